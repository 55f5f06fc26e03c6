"""Where a job goes on from, by the donefile alone. Pure functions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ps_trainer.clock import MINUTES_PER_DAY, Pass, to_datetime
from ps_trainer.config import Config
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


def gap(config: Config, record: Record) -> str | None:
    """Says what is left out if `passes.days` starts after the resume point."""
    minute, first = next_minute(record), config.passes.span.start
    if minute is None or first <= minute:
        return None
    return (
        f"passes.days starts at {to_datetime(first):%Y-%m-%d %H:%M}, so the rows from "
        f"{to_datetime(minute):%Y-%m-%d %H:%M} until then are left out"
    )


def skip_reason(record: Record, pass_: Pass) -> str | None:
    overlapping = (skip for skip in record.skips if skip.start < pass_.end and pass_.start < skip.end)
    return next((skip.reason for skip in overlapping), None)


def rate_cut(record: Record, pass_: Pass) -> float:
    """What the learning rates are multiplied by at this pass. The passes before a bad one keep theirs."""
    return math.prod(skip.lr_factor for skip in record.skips if pass_.start < skip.end <= pass_.end)


def covering(record: Record, pass_: Pass, config: Config) -> Record:
    """The record once that pass is over. It forgets the skips that no retained checkpoint lies before."""
    # Each day has a checkpoint, and a retained one keeps the chain that it builds on.
    chain = config.passes.full_checkpoint_every
    oldest = pass_.end - max(config.retention.days, config.retention.checkpoints) * MINUTES_PER_DAY
    if record.best:
        oldest = min(oldest, record.best.pass_.end)
    skips = tuple(skip for skip in record.skips if skip.end > oldest - (chain + 1) * MINUTES_PER_DAY)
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
