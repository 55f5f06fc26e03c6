"""Where a job goes on from, according to the donefile. These are pure functions."""

import math
from collections.abc import Iterable, Iterator

from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config.passes import PassSettings
from ps_trainer.store.record import Record


def next_minute(record: Record) -> int | None:
    """The start of the first pass that no whole-pass checkpoint holds. None before the first checkpoint."""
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


def gap(settings: PassSettings, record: Record) -> str | None:
    """Says what is left out if `passes.days` starts after the resume point."""
    minute, first = next_minute(record), settings.span.start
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
    """The factor by which rollbacks lower the learning rates at this pass, if it is one they left out."""
    return math.prod(skip.lr_factor for skip in record.skips if pass_.start < skip.end <= pass_.end)
