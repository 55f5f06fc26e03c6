"""Log files that rotate, on a local disk or in an object store, and whose errors never end the job."""

import contextlib
import logging
import logging.handlers
import sys
import threading
import time
from collections.abc import Iterator
from io import TextIOWrapper
from pathlib import Path

from ps_trainer.outages import single_attempt
from ps_trainer.store.output import Output
from ps_trainer.store.pace import Pace


class _WarnOnceHandler(logging.Handler):
    """Says once that the log cannot be written, where `logging` would print a traceback for each line."""

    _complained = False

    def handleError(self, record: logging.LogRecord | None) -> None:
        if not self._complained:
            self._complained = True
            problem = str(sys.exception()).partition("; ")[0]  # drops the advice, which assumes a failed job
            text = f"The log file cannot be written, and the job goes on without it: {problem}"
            notice = logging.makeLogRecord({"msg": text, "levelno": logging.WARNING, "levelname": "WARNING"})
            with contextlib.suppress(OSError, ValueError):
                print(self.format(notice), file=sys.stderr)


class LocalLog(_WarnOnceHandler, logging.handlers.RotatingFileHandler):
    """Writes `NAME.log`, and keeps older lines in `NAME.log.1`, `NAME.log.2` and so on."""

    def __init__(self, path: Path, max_bytes: int = 10_000_000, kept: int = 4) -> None:
        super().__init__(path, "a", max_bytes, kept, encoding="utf-8", delay=True, errors="replace")

    def _open(self) -> TextIOWrapper:
        Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
        return super()._open()

    def flush(self) -> None:
        try:
            super().flush()
        except OSError:
            self.handleError(None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.close()  # the next line opens the file that has the name by then


class RemoteLog(_WarnOnceHandler):
    """An object cannot be appended to, so `NAME.log` stays small and is uploaded whole after new lines.

    Once it is full it becomes `NAME.log.<nanoseconds>`. Logging a line never waits for the store.
    """

    def __init__(
        self, output: Output, name: str, max_bytes: int = 100_000, kept: int = 499, delay: float = 5
    ) -> None:
        super().__init__()
        self._output, self._file = output, f"{name}.log"
        self._max_bytes, self._kept, self._pace = max_bytes, kept, Pace(delay)
        self._stored: bytes | None = None  # what the object holds; unknown before the first upload
        self._pending = bytearray()
        self._timer: threading.Timer | None = None
        self._due = 0.0  # when that timer fires
        self._uploading = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._pending += f"{self.format(record)}\n".encode(errors="replace")
        except Exception:
            self.handleError(record)
        # A warning may be the last line before a kill, so it does not wait as long as the routine ones.
        delay = self._pace.shortest if record.levelno >= logging.WARNING else self._pace.seconds()
        due = time.monotonic() + delay
        if self._timer is None or due < self._due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._due = threading.Timer(delay, self.flush), due
            self._timer.daemon = True
            self._timer.start()

    def flush(self) -> None:
        assert self.lock is not None
        with self._uploading:
            with self.lock:
                if self._timer is not None:
                    self._timer.cancel()
                lines, self._pending, self._timer = self._pending, bytearray(), None
            if not lines:
                return
            try:
                self._upload(bytes(lines))
            except Exception:
                self.handleError(None)
                with self.lock:  # the next upload tries them again; a long outage drops the oldest
                    self._pending[:0] = lines[-self._max_bytes :]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.flush()
        with self._uploading:
            self._stored = None
            yield

    @single_attempt()
    def _upload(self, lines: bytes) -> None:
        path = f"logs/{self._file}"
        if self._stored is None:
            self._stored = self._output.read(path) if self._output.exists(path) else b""
        if self._stored and len(self._stored) + len(lines) > self._max_bytes:
            self._output.write(f"{path}.{time.time_ns()}", self._stored, durable=False)
            self._stored = b""
            older = sorted(name for name in self._output.list("logs") if name.startswith(f"{self._file}."))
            for name in older[: -self._kept]:
                self._output.remove(f"logs/{name}")
        self._output.write(path, self._stored + lines, durable=False)
        self._stored += lines
