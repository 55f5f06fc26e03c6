"""Puts together what `status` says, from the donefile, the lease, the history and the state file."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, takewhile
from typing import Any

from ps_trainer.errors import UserError
from ps_trainer.monitor.state import SHOWN, JobState
from ps_trainer.monitor.wording import Summary, place_of
from ps_trainer.store.donefile import Donefile, Record, Ref
from ps_trainer.store.folders import list_folders
from ps_trainer.store.history import History
from ps_trainer.store.lease import cut_off_since, is_held
from ps_trainer.store.output import Output
from ps_trainer.store.pin import pinned_dump

KILLED = "The job was killed, or its host was lost. Run the same command to resume."
_DETAILED_PASSES = 200


def status(
    output: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    *,
    all_passes: bool = False,
) -> dict[str, Any]:
    """How a job is doing, as `ps-trainer status --json` prints it: with the last 1,000 passes, or all."""
    return read_status(Output(output, storage_options), None if all_passes else 1000)


def read_status(
    output: Output, limit: int | None = 1000, *, brief: bool = False, since: str = ""
) -> dict[str, Any]:
    """The JSON object of `status --json`, with the last `limit` passes from the day `since` on.

    Slices and features can take a hundred times the memory of all else in a pass. With `brief`, only
    the latest passes keep them, and the days.
    """
    state, donefile = _true_state(output), Donefile(output)
    record = donefile.last
    if not record.sequence and not state.job and not output.exists("logs"):
        raise UserError(
            f"{output.url} holds no donefile.txt and no logs; give the output folder of a job that has run"
        )
    latest = islice(_newest_passes(output, record, running=state.claims_to_run), limit)
    newest = takewhile(lambda each: each["day"] >= since, latest)
    passes = list(_without_old_details(newest) if brief else newest)[::-1]
    trained_until = passes[-1]["end"] if passes else record.through and record.through.end
    return {
        **{key: getattr(state, key) for key in SHOWN},
        "lag_minutes": _lag_minutes(state, trained_until),
        "dump_lag_minutes": _lag_minutes(state, record.dump.pass_.end if record.dump else None),
        **{kind: _snapshot(getattr(record, kind)) for kind in ("checkpoint", "dump", "best")},
        "pinned": _snapshot(pinned_dump(output, donefile)),
        "oldest_checkpoint": _snapshot(_oldest_checkpoint(output, donefile)),
        "lr_factor": record.lr_factor,
        "last_rollback": _last_rollback(donefile),
        "processes": state.processes,
        "events": state.events,
        "passes": passes,
    }


def _true_state(output: Output) -> JobState:
    """The job's state. The lease decides whether it is alive, since a killed job's file still says so."""
    state = JobState.read(output)
    if state.claims_to_run and not is_held(output):
        state = JobState.read(output)  # the job may have ended properly since the first read
        if state.claims_to_run and (since := cut_off_since(output)):
            state.state, state.activity, state.since = "waiting", "its output to take writes again", since
        elif state.claims_to_run:
            state.end("failed", KILLED)
            state.since = None
    return state


def _newest_passes(output: Output, record: Record, running: bool) -> Iterator[Summary]:
    """A job that is not running will train the passes after its last record again, so they are left out."""
    for each in History(output).newest_first():
        if running or (record.through and each["end"] <= record.through.end):
            yield each


def _without_old_details(newest_first: Iterable[Summary]) -> Iterator[Summary]:
    with_rows = 0
    for each in newest_first:
        if with_rows >= _DETAILED_PASSES:
            each["features"] = {}
            for metrics in (each, each["holdout"] or {}):
                metrics.pop("slices", None)
        with_rows += bool(each["rows"])
        yield each


def _oldest_checkpoint(output: Output, donefile: Donefile) -> Ref | None:
    """How far back a rollback can go. The search ends with the day of the oldest folder."""
    folders = [each for each in list_folders(output) if each.startswith("checkpoints/")]
    first_day = min(folders, default="~").removeprefix("checkpoints/")[:8]
    recent = takewhile(lambda ref: ref.pass_.day >= first_day, donefile.checkpoints())
    return [None, *(ref for ref in recent if ref.path in folders)][-1]


def _last_rollback(donefile: Donefile) -> dict[str, Any] | None:
    """Searches the recent records, since a rollback by hand leaves no event in the state file."""
    for record in islice(donefile.newest_first(), 1000):
        if record.kind == "rollback":
            return {"to": _snapshot(record.checkpoint), "reason": record.reason}
    return None


def _snapshot(ref: Ref | None) -> dict[str, Any] | None:
    return None if ref is None else place_of(ref.pass_)


def _lag_minutes(state: JobState, end: int | None) -> float | None:
    return None if end is None else round(state.lag_seconds(end) / 60, 1)
