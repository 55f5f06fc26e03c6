"""The pass loop tells the Monitor what it does, and the Monitor feeds the log, state file and exporters."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

from ps_trainer.clock import Pass
from ps_trainer.config.job import Config
from ps_trainer.errors import Failure
from ps_trainer.monitor.live.console import ConsoleLog
from ps_trainer.monitor.live.lines import day_line, pass_line, progress_line
from ps_trainer.monitor.live.logs import flush_logs, log, pausing_log_file, without_secrets
from ps_trainer.monitor.state import PATH, EventKind, JobState
from ps_trainer.monitor.wording import Summary, moment, place_of
from ps_trainer.outages import single_attempt
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.output import Output
from ps_trainer.store.pace import Pace

TICK_SECONDS = 0.2
SAVE_SECONDS, REMOTE_SAVE_SECONDS = 0.5, 5.0
BAR_SECONDS = 0.5  # a bar for a shorter pass would only flicker
PROGRESS_LINE_SECONDS = 15.0  # where there is no terminal, a log line stands in for the bar

Measure = Callable[[], tuple[int, float]]
"""Gives the rows of a pass so far, and the share of it that is done."""


class Monitor:
    """Runs in server 0 while it holds the lease. Calls update the state; a thread shows and saves it."""

    def __init__(self, config: Config, output: Output, job: str) -> None:
        self._config, self._output = config, output
        self._state = JobState(job, "running", since=time.time(), activity="starting")
        self._state.timezone, self._state.regression = config.passes.timezone, config.dataset.regressions[0]
        with contextlib.suppress(Failure):  # the job starts even if the events of earlier runs are unreadable
            earlier = JobState.read(output)
            self._state.events, self._state.event_counts = earlier.events, earlier.event_counts
        self._metrics: Any = None  # those of Prometheus, if `monitor.port` is set
        self._exporters = self._start_exporters()
        self._console = next((h for h in log.handlers if isinstance(h, ConsoleLog)), ConsoleLog(plain=True))
        self._measure: Measure | None = None
        self._lock = threading.RLock()  # guards the state, and is never held while the store is written to
        self._saving = threading.Lock()
        self._saved, self._failing = b"", False
        self._pace = None if output.can_append else Pace(REMOTE_SAVE_SECONDS)
        self._progress_logged_at = 0.0
        self._awaited: dict[int, str] = {}  # for each rank in an outage: the store that it waits for
        self._outage_since = 0.0
        self._closing = threading.Event()
        self._save()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def processes(self, processes: list[dict[str, Any]]) -> None:
        with self._lock:
            self._state.processes, self._awaited = processes, {}
        self._save()

    def waiting(self, what: str, since: float) -> None:
        self._begin("waiting", without_secrets(what, self._config), since)
        log.info("waiting for %s since %s", what, moment(since))

    @contextlib.contextmanager
    def interrupted(self, what: str) -> Iterator[None]:
        """Shows the job as waiting for `what` during the block, and then restores its previous activity."""
        with self._lock:
            before = self._state.state, self._state.activity, self._state.since
            self._state.state, self._state.activity, self._state.since = "waiting", what, time.time()
        log.warning("waiting for %s", what)
        self._save()
        yield
        with self._lock:
            self._state.state, self._state.activity, self._state.since = before

    @contextlib.contextmanager
    def pausing_logs(self, clean: Callable[[str], str]) -> Iterator[None]:
        """Lets the block rewrite the log and the state file. `clean` rewrites the events in memory."""
        with self._lock:
            self._state.events = [event | {"text": clean(event["text"])} for event in self._state.events]
        with self._saving, pausing_log_file():
            yield

    def outage(self, rank: int, awaited: str | None) -> None:
        """Records that a rank waits for a store; None ends the wait. Any thread may call this."""
        with self._lock:
            was_away = bool(self._awaited)
            if awaited:
                self._awaited[rank] = without_secrets(awaited, self._config)
            else:
                self._awaited.pop(rank, None)
            if awaited and not was_away:
                self._outage_since = time.time()
                minutes = self._config.cluster.outage_minutes
                self.event(
                    "outage", f"waiting up to {minutes:g} minutes (cluster.outage_minutes) for {awaited}"
                )
            elif was_away and not self._awaited:
                log.info("no longer waiting for the store, after %.0f s", time.time() - self._outage_since)

    def accepted(self) -> None:
        log.info("the hold is accepted, and the model is published")
        if self._metrics:
            self._metrics.note_acceptance()

    def damage(self, what: str) -> None:
        self.event("warning", f"{what}. The job still holds the weights, and will save them again")

    def working(self, pass_: Pass, activity: str, progress: Measure | None = None) -> None:
        """The monitor's thread calls `progress` while the activity lasts."""
        with self._lock:
            self._begin("running", activity, time.time())
            self._state.current, self._measure = place_of(pass_), progress

    def finished_pass(self, summary: Summary) -> None:
        """Called by the thread that commits a pass, so the next pass may already be running."""
        with self._lock:
            if self._state.current == {"day": summary["day"], "pass": summary["pass"]}:
                self._measure = None
            self._console.show("")
        regression = self._state.regression
        log.info("%s", pass_line(summary, regression), extra={"fields": {"event": "pass", **summary}})
        if summary["day_metrics"] and summary["day_metrics"]["rows"] > summary["rows"]:
            log.info("%s", day_line(summary, regression))
        for exporter in self._exporters:
            exporter.add(summary)

    def event(self, kind: EventKind, text: str, pass_: Pass | None = None) -> None:
        with self._lock:
            self._state.add_event(kind, without_secrets(text, self._config), pass_)
        prefix = (f"{pass_}: " if pass_ else "") + ("" if kind == "warning" else f"{kind}: ")
        log.warning("%s%s", prefix, text, extra={"fields": {"event": kind}})
        if kind in ("restart", "rollback", "fallback"):  # these are rare, and this process may die next
            self._save()

    def close(self, state: Literal["finished", "stopped", "failed"], error: str | None = None) -> None:
        self._closing.set()
        self._thread.join()
        self._state.end(state, without_secrets(error, self._config))
        self._console.show("")
        self._save()
        while self._exporters:
            self._exporters.pop().close()
        flush_logs()

    def _start_exporters(self) -> list[Any]:
        """Each exporter has `add` and `close`. They are imported here, since their libraries load slowly."""
        settings, exporters = self._config.monitor, list[Any]()
        if settings.tensorboard:
            from ps_trainer.monitor.live.tensorboard import TensorBoard

            exporters.append(TensorBoard(self._output))
        if settings.port is not None:
            from ps_trainer.monitor.live.endpoint import Endpoint, PrometheusMetrics

            earlier = History(self._output).newest_first()
            self._metrics = metrics = PrometheusMetrics(
                self._state, Donefile(self._output).last, earlier, self._config.passes
            )
            exporters.append(Endpoint(settings.host, settings.port, metrics))
        return exporters

    def _begin(self, state: str, activity: str, since: float) -> None:
        with self._lock:
            self._state.state, self._state.activity, self._state.since = state, activity, since
            self._state.current = self._state.progress = self._measure = None

    def _watch(self) -> None:
        due = 0.0
        while not self._closing.wait(TICK_SECONDS):
            with self._lock:
                self._show_progress()
            if time.monotonic() >= due:
                due = time.monotonic() + (self._pace.seconds() if self._pace else SAVE_SECONDS)
                self._save()

    def _show_progress(self) -> None:
        # `_measure` reads what the pass loop is changing, so it may raise. That costs one frame of the bar.
        with contextlib.suppress(Exception):
            if self._measure:
                rows, share = self._measure()
                self._state.progress = {"rows": int(rows), "share": float(share)}
        state, now = self._state, time.time()
        seconds = now - state.since if state.current and state.since else 0.0
        if self._console.redraws:
            self._console.show(progress_line(state, seconds, bar=True) if seconds >= BAR_SECONDS else "")
        elif min(seconds, now - self._progress_logged_at) >= PROGRESS_LINE_SECONDS:
            self._progress_logged_at = now
            log.info("%s", progress_line(state, seconds, bar=False))

    @single_attempt()
    def _save(self) -> None:
        with self._saving:
            with self._lock:
                state = self._state
                if state.claims_to_run and (awaited := next(iter(self._awaited.values()), None)):
                    state = replace(state, state="waiting", activity=awaited, since=self._outage_since)
                content = state.encode()
            if content == self._saved:
                return
            try:
                self._output.write(PATH, content, durable=False)
            except Exception as error:
                if not self._failing:
                    log.warning("%s cannot be written, so `status` is out of date: %s", PATH, error)
                self._failing = True
            else:
                self._saved, self._failing = content, False


@single_attempt()
def record_failure(config: Config, job: str, message: str) -> None:
    """Stores why the job failed, unless the state is another job's. Call it once server 0 is dead."""
    with contextlib.suppress(Exception):  # an error here must not hide the job's own failure
        output = Output(config.output, config.storage_options)
        state = JobState.read(output)
        if state.job == job:
            state.end("failed", without_secrets(message, config))
            output.write(PATH, state.encode(), durable=False)
