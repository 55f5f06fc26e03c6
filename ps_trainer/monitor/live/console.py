"""The log on stderr. On a terminal its last line is the progress bar, which is redrawn in place."""

import contextlib
import logging
import os
import sys

_ERASE_LINE = "\r\x1b[K"


class Console(logging.Handler):
    """Leaves the cursor visible and at the start of the line, so a killed job leaves a sane terminal."""

    def __init__(self, plain: bool = False) -> None:
        super().__init__()
        self.redraws = not plain and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._footer = ""

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n"
        self._write(f"{_ERASE_LINE}{line}{self._footer}\r" if self.redraws else line)

    def show(self, footer: str) -> None:
        """Replaces the line under the log. An empty one takes it away."""
        assert self.lock is not None
        with self.lock:
            footer = footer[: _columns() - 1]  # a wrapped line could not be erased
            if footer != self._footer:
                self._footer = footer
                self._write(f"{_ERASE_LINE}{footer}\r")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a closed terminal or pipe must not end the job
            sys.stderr.write(text)
            sys.stderr.flush()


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:
        return 80
