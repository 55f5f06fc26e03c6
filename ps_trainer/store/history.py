"""Each pass's summary, as a line of JSON in metrics/DAY.jsonl."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ps_trainer.clock import to_datetime
from ps_trainer.store.output import Output
from ps_trainer.store.record import refuse_newer

VERSION = 1

_FOLDER = "metrics"
_UPLOAD_SECONDS = 2.0

Summary = dict[str, Any]


class History:
    """Reads and appends summaries. A summary is identified by "start", the first minute of its pass.

    Only the holder of the lease writes.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self._unsynced: set[str] = set()
        self._file: str | None = None  # The day that is being appended to.
        self._contents = bytearray()  # That day's whole file, kept for a store that cannot append.
        self._uploaded_at = float("-inf")

    def append(self, summary: Summary) -> None:
        name, line = _file_of(summary["start"]), _encode([summary])
        if name != self._file:
            line = self._turn_to(name) + line
        self._unsynced.add(name)
        if disk := self._output.disk:
            self._file = None  # A write that fails may leave a torn line.
            with self._output.explaining("append to", name), disk.open(name, "ab") as file:
                file.write(line)
            self._file = name
        else:
            self._contents += line
            if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
                self.sync()

    def sync(self) -> None:
        """Makes the appended summaries durable. Call it before committing the record that covers them."""
        for name in self._unsynced:
            if self._output.disk:
                self._output.sync(name)
            else:
                self._output.write(name, bytes(self._contents))
                self._uploaded_at = time.monotonic()
        self._unsynced.clear()

    def rewind(self, minute: int) -> None:
        """Forgets the passes that start at that minute or later."""
        self.sync()
        self._file = None
        for name in reversed(self._files()):
            if name < _file_of(minute):
                return
            summaries = self._read_day(name)
            kept = [summary for summary in summaries if summary["start"] < minute]
            if not kept:
                self._output.remove(name)
            elif len(kept) < len(summaries):
                self._output.write(name, _encode(kept))

    def read(self, limit: int | None = None) -> list[Summary]:
        """The summaries of the last `limit` passes, oldest first."""
        if not self._output.disk:
            self.sync()
        newest_first: list[Summary] = []
        for name in reversed(self._files()):
            if limit is not None and len(newest_first) >= limit:
                break
            newest_first += reversed(self._read_day(name))
        return newest_first[:limit][::-1]

    def _turn_to(self, name: str) -> bytes:
        """Switches to a day's file. Returns a newline if its last line is torn, to be written first."""
        contents = self._output.read_or_empty(name)
        if not self._output.disk:
            self.sync()
            self._contents = bytearray(contents)
        self._file = name
        return b"" if contents[-1:] in (b"", b"\n") else b"\n"

    def _files(self) -> list[str]:
        names = self._output.list(_FOLDER)
        return [f"{_FOLDER}/{name}" for name in names if re.fullmatch(r"\d{8}\.jsonl", name)]

    def _read_day(self, name: str) -> list[Summary]:
        by_start = {}
        for line in self._output.read_or_empty(name).splitlines():
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # A torn line.
                summary = json.loads(line)
                refuse_newer(self._output.path(name), summary.pop("version"), VERSION)
                by_start[int(summary["start"])] = summary
        return [by_start[start] for start in sorted(by_start)]


def _file_of(minute: int) -> str:
    return f"{_FOLDER}/{to_datetime(minute):%Y%m%d}.jsonl"


def _encode(summaries: Iterable[Summary]) -> bytes:
    return "".join(json.dumps({"version": VERSION, **summary}) + "\n" for summary in summaries).encode()
