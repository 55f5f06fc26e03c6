"""The log on stderr. On a terminal its last line is the progress bar, which is redrawn in place."""

import contextlib
import logging
import os
import sys

_ERASE_LINE = "\r\x1b[K"


class ConsoleLog(logging.Handler):
    """Leaves the cursor visible and at the start of the line, so a killed job leaves a usable terminal."""

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.redraws = not plain and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._footer = ""

    def emit(self, record: logging.LogRecord) -> None:
        self._write(f"{self.format(record)}\n")

    def show(self, footer: str) -> None:
        """Replaces the line under the log. An empty footer removes that line."""
        assert self.lock is not None
        with self.lock:
            if footer != self._footer:
                self._footer = footer
                self._write("")

    def _write(self, lines: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed terminal or pipe must not end the job
            if self.redraws:
                columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                footer = self._footer[: columns - 1]  # a wrapped line could not be erased
                lines = f"{_ERASE_LINE}{lines}{footer}\r"
            print(lines, end="", file=sys.stderr, flush=True)
