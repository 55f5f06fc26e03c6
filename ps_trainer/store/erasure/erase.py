"""The steps of an erasure, in their order. Each can be repeated, so a crash loses nothing."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime
from zoneinfo import ZoneInfo

from msgspec import Struct

from ps_trainer.clock import to_datetime, to_minute
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.erasure.fingerprints import write_fingerprints
from ps_trainer.store.erasure.snapshots import erase_from_snapshots, retained_specs
from ps_trainer.store.erasure.targets import Targets
from ps_trainer.store.erasure.texts import erase_from_texts
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output

LogPause = Callable[[], AbstractContextManager[object]]
"""During its block, a running job keeps off its log files."""


class Erasure(Struct, frozen=True, tag="erase"):
    feature: str
    words: list[str]
    """The ids, as the data spells them."""
    time: float
    """When it was asked for."""


def erase(output: Output, donefile: Donefile, lease: Lease, erasure: Erasure, pause_logs: LogPause) -> str:
    """Returns some lines on what was removed."""
    from ps_trainer.store.erasure.predictions import erase_from_predictions  # most jobs never load pyarrow

    specs, through = retained_specs(output, donefile), donefile.last.through
    targets, zone = Targets(specs, erasure.feature, erasure.words), specs[0].timezone
    asked = datetime.fromtimestamp(erasure.time, ZoneInfo(zone)).replace(tzinfo=None)
    until = max(to_minute(asked) + 1, through.end if through else 0)
    write_fingerprints(output, targets.fingerprints, until)
    notes = erase_from_snapshots(output, donefile, lease, targets)
    predictions = erase_from_predictions(output, targets)
    with pause_logs():
        notes += erase_from_texts(output, targets)
    if not targets.found:
        notes.append("Unless they were erased before, check that each line holds an id and no more.")
    if targets.crosses:
        notes.append(
            f"Not erased: the keys of {_names(targets.crosses)}. A cross's keys are hashes of several ids, "
            "and cannot be found by one of them. To drop them all, give the cross a new `table`."
        )
    return "\n".join(
        [
            f"Erased the ids from {_names(targets.features)}. Ids that had a key: {targets.found:,}. "
            f"Saved predictions that were removed: {predictions:,}.",
            *notes,
            f"Passes that start before {to_datetime(until):%Y-%m-%d %H:%M} ({zone}) leave out the rows "
            "with these ids. Later ones learn them anew.",
        ]
    )


def _names(features: set[str]) -> str:
    return ", ".join(f'"{name}"' for name in sorted(features))
