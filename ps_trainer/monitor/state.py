"""`logs/state.json`: what the job is doing now, and what went wrong lately. No commit depends on it."""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Literal, Self, get_args

from ps_trainer.clock import Pass, end_timestamp
from ps_trainer.monitor.wording import place_of
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, refuse_newer

PATH = "logs/state.json"
# These keys are the public JSON of `status` and the stored format, so their fields cannot be renamed.
SHOWN = ("state", "activity", "since", "current", "progress", "error", "timezone", "regression")
_STORED = ("job", *SHOWN, "processes", "events", "event_counts")

EventKind = Literal["restart", "hold", "rollback", "skip", "fallback", "outage", "warning"]
EVENT_KINDS: tuple[EventKind, ...] = get_args(EventKind)
_EVENTS_OF_A_KIND = 100  # the limit is by kind, so that a flood of warnings cannot push out a rollback
_LONGEST_TEXT = 1000


@dataclass
class JobState:
    job: str = ""
    state: str = "stopped"
    since: float | None = None
    """When the activity began, or when the job ended."""
    activity: str | None = None
    """Such as "training", or what a waiting job waits for."""
    current: dict[str, Any] | None = None
    """The `day` and `pass` under way."""
    progress: dict[str, float] | None = None
    """The `rows` so far, and the `share` of the pass that is done."""
    error: str | None = None
    timezone: str = "UTC"
    regression: bool = False
    processes: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    event_counts: dict[str, int] = field(default_factory=dict)

    @property
    def claims_to_run(self) -> bool:
        return self.state in ("running", "waiting")

    def add_event(self, kind: EventKind, text: str, pass_: Pass | None) -> None:
        same = [event for event in self.events if event["kind"] == kind]
        if len(same) >= _EVENTS_OF_A_KIND:
            self.events.remove(same[0])
        where = place_of(pass_) if pass_ else {"day": None, "pass": None}
        self.events.append({"time": time.time(), "kind": kind, "text": text[:_LONGEST_TEXT], **where})
        self.event_counts[kind] = self.event_counts.get(kind, 0) + 1

    def end(self, state: str, error: str | None) -> None:
        self.state, self.error, self.since = state, error, time.time()
        self.activity, self.progress, self.processes = None, None, []

    def lag_seconds(self, end: int) -> float:
        """The time since the wall-clock minute `end` in the job's timezone; 0 if that is still to come."""
        return max(0.0, time.time() - end_timestamp(end, self.timezone))

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION} | {key: getattr(self, key) for key in _STORED}).encode()

    @classmethod
    def read(cls, output: Output) -> Self:
        """A file that was deleted with the logs, or torn by a power cut, reads as a stopped job."""
        try:
            stored = json.loads(output.read(PATH))
        except (FileNotFoundError, ValueError):
            return cls()
        refuse_newer(output.path(PATH), stored.get("version", VERSION), VERSION)
        return cls(**{key: stored[key] for key in _STORED if key in stored})
