"""Where a job goes on from, by the donefile alone. Pure functions."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config.job import RetentionSettings
from ps_trainer.store.donefile import Record, Ref


def next_minute(record: Record) -> int | None:
    """The first minute of data that is not wholly in the resume point. None before the first checkpoint."""
    if record.provisional:
        return record.provisional.pass_.start
    return record.checkpoint.pass_.end if record.checkpoint else None


def is_published(record: Record, pass_: Pass) -> bool:
    """Whether serving has seen this pass or a later one, so that it is not published again."""
    return record.dump is not None and pass_.end <= record.dump.pass_.end


def dumped_passes(newest_first: Iterable[Record], minute: int | None) -> Iterator[int]:
    """The ends of the passes from that minute on that have a dump."""
    for record in newest_first:
        if record.dump is None or (minute is not None and record.dump.pass_.end <= minute):
            return
        yield record.dump.pass_.end


def skip_reason(record: Record, pass_: Pass) -> str | None:
    return next((why for start, end, why in record.skips if start < pass_.end and pass_.start < end), None)


def covering(record: Record, pass_: Pass, retention: RetentionSettings) -> Record:
    """The record once that pass is over. It forgets the skips that no retained checkpoint lies before."""
    horizon = pass_.end - (max(retention.days, retention.checkpoints) + 1) * MINUTES_PER_DAY
    skips = tuple(skip for skip in record.skips if skip[1] > horizon)
    return replace(record, kind="pass", day=pass_.day, through=pass_, skips=skips, reason=None)


def going_back(record: Record, checkpoint: Ref | None, reason: str) -> Record:
    """The record that gives up everything after a whole-pass checkpoint, except what was published."""
    covered = [ref.pass_ for ref in (checkpoint, record.dump) if ref]
    through = max(covered, key=lambda pass_: pass_.end, default=None)
    return replace(
        record,
        kind="abandon",
        day=through.day if through else record.day,
        through=through,
        checkpoint=checkpoint,
        provisional=None,
        best=record.best_up_to(checkpoint),
        reason=reason,
    )
