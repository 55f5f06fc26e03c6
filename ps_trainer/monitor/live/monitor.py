"""The one object that the pass loop tells what it does. It feeds the log, the state file and the metrics."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, Protocol

from ps_trainer.clock import Pass
from ps_trainer.config.job import Config
from ps_trainer.errors import Failure
from ps_trainer.monitor.live.logs import flush_logs
from ps_trainer.monitor.live.progress import Progress
from ps_trainer.monitor.live.secrets import Secrets
from ps_trainer.monitor.state import PATH, EventKind, State
from ps_trainer.monitor.wording import Summary, day_line, moment, pass_line, place_of
from ps_trainer.store.output import Output

log = logging.getLogger("ps_trainer")

_TICK_SECONDS = 0.2
_SAVE_SECONDS = 0.5
_REMOTE_SAVE_SECONDS = 5.0


class Exporter(Protocol):
    def add(self, summary: Summary) -> None: ...
    def close(self) -> None: ...


class Monitor:
    """Lives in server 0 while it holds the lease. Calls only take note; a thread draws and writes."""

    def __init__(self, config: Config, output: Output, job: str) -> None:
        self._output, self._secrets = output, Secrets(config)
        earlier = State()
        with contextlib.suppress(Failure):  # the events of earlier runs are not worth a job
            earlier = State.read(output)
        self._state = State(
            job=job,
            state="running",
            since=time.time(),
            activity="starting",
            timezone=config.passes.timezone,
            regression=config.train.regression,
            events=earlier.events,
            event_counts=earlier.event_counts,
        )
        self._exporters = _start_exporters(config, output, self._state)
        self._progress = Progress()
        self._measure: Callable[[], tuple[int, float]] | None = None
        self._lock = threading.RLock()  # over the state; never held while the store is written to
        self._saving = threading.Lock()
        self._saved, self._saved_at, self._failing = b"", 0.0, False
        self._changed, self._closing = threading.Event(), threading.Event()
        self._save()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def processes(self, processes: list[dict[str, Any]]) -> None:
        with self._lock:
            self._state.processes = list(processes)
        self._save()

    def waiting(self, what: str, since: float) -> None:
        self._begin("waiting", self._secrets.mask(what), since, None, None)
        log.info("waiting for %s since %s", what, moment(since))

    def working(
        self, pass_: Pass, activity: str, progress: Callable[[], tuple[int, float]] | None = None
    ) -> None:
        """`progress` gives the rows so far and the share that is done. Another thread calls it."""
        self._begin("running", activity, time.time(), place_of(pass_), progress)

    def finished_pass(self, summary: Summary) -> None:
        with self._lock:
            self._measure = None
            self._progress.clear()
        regression = self._state.regression
        log.info("%s", pass_line(summary, regression), extra={"fields": {"event": "pass", **summary}})
        if summary["day_metrics"] and summary["day_metrics"]["rows"] > summary["rows"]:
            log.info("%s", day_line(summary, regression))
        for exporter in self._exporters:
            exporter.add(summary)

    def event(self, kind: EventKind, text: str, pass_: Pass | None = None) -> None:
        place = place_of(pass_) if pass_ else None
        with self._lock:
            self._state.add_event(kind, self._secrets.mask(text), place)
        prefix = (f"{pass_}: " if pass_ else "") + ("" if kind == "warning" else f"{kind}: ")
        log.warning("%s%s", prefix, text, extra={"fields": {"event": kind}})
        if kind in ("restart", "rollback", "fallback"):  # rare, and this process may be about to die
            self._save()
        self._changed.set()

    def close(self, state: Literal["finished", "stopped", "failed"], error: str | None = None) -> None:
        with self._lock:  # or the thread could clear `_changed` after this, and sleep for ever
            self._closing.set()
            self._changed.set()
        self._thread.join()
        with self._lock:
            self._state.end(state, error and self._secrets.mask(error))
            self._progress.clear()
        self._save()
        while self._exporters:
            self._exporters.pop().close()
        flush_logs()

    def _begin(
        self,
        state: str,
        activity: str,
        since: float,
        place: dict[str, Any] | None,
        measure: Callable[[], tuple[int, float]] | None,
    ) -> None:
        with self._lock:
            self._state.state, self._state.activity, self._state.since = state, activity, since
            self._state.current, self._state.progress, self._measure = place, None, measure
        self._changed.set()

    def _watch(self) -> None:
        """Ticks while there is work to show or a change to save, and otherwise sleeps until told."""
        interval = _SAVE_SECONDS if self._output.is_local else _REMOTE_SAVE_SECONDS
        while self._changed.wait() and not self._closing.wait(_TICK_SECONDS):
            self._show_progress()
            if time.monotonic() - self._saved_at >= interval:
                with self._lock:
                    if self._state.state == "waiting" and not self._closing.is_set():
                        self._changed.clear()
                self._save()

    def _show_progress(self) -> None:
        measure, progress = self._measure, None
        if measure is not None:
            # It reads what the pass loop is changing. A miss costs one frame of the bar.
            with contextlib.suppress(Exception):
                rows, share = measure()
                progress = {"rows": int(rows), "share": float(share)}
        with self._lock:
            if progress is not None and measure is self._measure:
                self._state.progress = progress
            self._progress.show(self._state)

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                content = self._state.encode()
            self._saved_at = time.monotonic()
            if content == self._saved:
                return
            try:
                self._output.write(PATH, content, durable=False)
            except Exception as error:
                if not self._failing:
                    log.warning("%s cannot be written, so `status` is out of date: %s", PATH, error)
                self._failing = True
                self._changed.set()
            else:
                self._saved, self._failing = content, False


def record_failure(config: Config, job: str, message: str) -> None:
    """Leaves the cause for `status`, unless the state is another job's. Call it once server 0 is dead."""
    with contextlib.suppress(Exception):  # the failure may be the store's own, and must not be hidden
        output = Output(config.output, config.storage_options)
        state = State.read(output)
        if state.job == job:
            state.end("failed", Secrets(config).mask(message))
            output.write(PATH, state.encode(), durable=False)


def _start_exporters(config: Config, output: Output, state: State) -> list[Exporter]:
    """Imports them only here, so that a job without them does not wait for their libraries."""
    exporters: list[Exporter] = []
    if config.monitor.tensorboard:
        from ps_trainer.monitor.live.tensorboard import TensorBoard

        exporters.append(TensorBoard(output))
    if config.monitor.port is not None:
        from ps_trainer.monitor.live.endpoint import Endpoint

        exporters.append(Endpoint(config.monitor.host, config.monitor.port, output, state))
    return exporters
