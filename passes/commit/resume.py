"""Where a job goes on from, according to the donefile. These are pure functions."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config.passes import PassSettings
from ps_trainer.store.record import Record, Ref

FOR_LATE_FILES = "files landed late, and no pass was left"
"""The reason in the record with which a finished job goes back, to train its last pass again."""


def next_minute(record: Record) -> int | None:
    """The start of the first pass that no whole-pass checkpoint holds. None before the first checkpoint."""
    if record.provisional:
        return record.provisional.pass_.start
    return record.checkpoint.pass_.end if record.checkpoint else None


def is_published(record: Record, pass_: Pass) -> bool:
    """Whether serving has seen this pass or a later one, so that it is not published again."""
    return record.dump is not None and pass_.end <= record.dump.pass_.end


def has_own_dump(newest_first: Iterable[Record], pass_: Pass) -> bool:
    """Whether this very pass was published, before a crash made the job train it again."""
    dumps = takewhile(lambda dump: dump and dump.pass_.end >= pass_.end, (each.dump for each in newest_first))
    return any(dump and dump.pass_.end == pass_.end for dump in dumps)


def is_dump_outdated(newest_first: Iterable[Record], last: Record) -> bool:
    """Whether the served dump's pass has been trained again for late files, which that dump lacks."""
    since_the_dump = takewhile(lambda each: each.dump == last.dump, newest_first)
    return any(each.reason == FOR_LATE_FILES for each in since_the_dump)


def candidates(
    last: Record, checkpoints: Iterable[Ref], exists: Callable[[str], bool], provisional: bool
) -> Iterator[Ref]:
    """The checkpoints to try, newest first. Retention has removed some, but never that of the last record."""
    if provisional and last.provisional:
        yield last.provisional
    yield from (ref for ref in checkpoints if ref == last.checkpoint or exists(ref.path))


def covered_until(settings: PassSettings, record: Record) -> int:
    """The minute up to which the history of passes stands. Passes that fall into a gap are forgotten."""
    if not record.provisional and gap(settings, record):
        return next_minute(record) or 0
    return record.through.end if record.through else 0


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


def left_out_files(record: Record) -> set[str]:
    """The late files that passes had taken before a rollback left these out."""
    return {path for skip in record.skips for path in skip.late_files}


def is_past_skips(record: Record, pass_: Pass) -> bool:
    """Whether the pass comes after all that rollbacks have left out."""
    return all(skip.end <= pass_.start for skip in record.skips)


def rate_cut(record: Record, pass_: Pass) -> float:
    """The factor by which rollbacks lower the learning rates at this pass, if it is one they left out."""
    return math.prod(skip.lr_factor for skip in record.skips if pass_.start < skip.end <= pass_.end)
