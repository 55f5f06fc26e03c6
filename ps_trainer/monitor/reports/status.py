"""Puts together what `status` says, from the donefile, the lease, the history and the state file."""

from itertools import islice
from typing import Any

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.errors import UserError
from ps_trainer.monitor.lag import lag_seconds
from ps_trainer.monitor.state import State
from ps_trainer.monitor.wording import Summary, place_of
from ps_trainer.store.donefile import Donefile, Record, Ref
from ps_trainer.store.history import History
from ps_trainer.store.lease import is_held
from ps_trainer.store.output import Output

KILLED = "The job was killed, or its host was lost. Run the same command to resume."


def read_status(output: Output, limit: int | None = 1000) -> dict[str, Any]:
    """The JSON object of `status --json`, with the last `limit` passes."""
    state, donefile = _true_state(output), Donefile(output)
    record = donefile.last
    if not record.sequence and not state.job and not output.exists("logs"):
        raise UserError(
            f"{output.url} holds no donefile.txt and no logs; give the output folder of a job that has run"
        )
    passes = _passes(output, record, limit, running=state.claims_to_run)
    trained_until = passes[-1]["end"] if passes else record.through and record.through.end
    return {
        "state": state.state,
        "activity": state.activity,
        "since": state.since,
        "current": state.current,
        "progress": state.progress,
        "error": state.error,
        "timezone": state.timezone,
        "regression": state.regression,
        "lag_minutes": _lag_minutes(trained_until, state.timezone),
        "dump_lag_minutes": _lag_minutes(record.dump and record.dump.pass_.end, state.timezone),
        "checkpoint": _snapshot(record.checkpoint),
        "dump": _snapshot(record.dump),
        "best": _snapshot(record.best),
        "lr_factor": record.lr_factor,
        "last_rollback": _last_rollback(donefile),
        "processes": state.processes,
        "events": state.events,
        "passes": passes,
    }


def _true_state(output: Output) -> State:
    """A killed job could not say so: the lease, not the state file, tells whether it is alive."""
    state = State.read(output)
    if state.claims_to_run and not is_held(output):
        state = State.read(output)  # it may have ended properly between the two looks
        if state.claims_to_run:
            state.end("failed", KILLED)
            state.since = None
    return state


def _passes(output: Output, record: Record, limit: int | None, running: bool) -> list[Summary]:
    if running:
        return History(output).read(limit)
    # Passes after the last record will be trained again. There is a record each day, which bounds them.
    passes = History(output).read(limit and limit + MINUTES_PER_DAY)
    covered = [each for each in passes if record.through and each["end"] <= record.through.end]
    return covered[-limit:] if limit else covered


def _last_rollback(donefile: Donefile) -> dict[str, Any] | None:
    """From the recent records, since a rollback by hand leaves no event."""
    for record in islice(donefile.newest_first(), 1000):
        if record.kind == "rollback":
            return {"to": _snapshot(record.checkpoint), "reason": record.reason}
    return None


def _snapshot(ref: Ref | None) -> dict[str, Any] | None:
    return None if ref is None else place_of(ref.pass_)


def _lag_minutes(end: int | None, timezone: str) -> float | None:
    return None if end is None else round(lag_seconds(end, timezone) / 60, 1)
