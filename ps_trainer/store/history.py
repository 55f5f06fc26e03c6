"""Each pass's summary, as a line of JSON in metrics/DAY.jsonl."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

from ps_trainer.clock import to_datetime
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, refuse_newer

_FOLDER = "metrics"
_UPLOAD_SECONDS = 2.0

Summary = dict[str, Any]
"""What the pass loop records of one pass, as `status --json` lists it."""


class History:
    """Reads and appends summaries. A summary is identified by "start", the first minute of its pass.

    Only the holder of the lease writes.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self._file: str | None = None  # The day that is being appended to.
        self._contents = bytearray()  # That day's whole file, for a store that cannot append.
        self._is_synced, self._synced_at = True, float("-inf")

    def append(self, summary: Summary) -> None:
        name, line = _file_of(summary["start"]), _encode([summary])
        if name != self._file:
            self.sync()
            self._file, self._contents = name, bytearray(self._output.read_or_empty(name))
            if self._contents[-1:] not in (b"", b"\n"):  # A crash tore the last line.
                line = b"\n" + line
        self._is_synced = False
        if (disk := self._output.disk) and self._output.can_append:
            attempts = chain([line], repeat(b"\n" + line))  # An attempt that fails may leave a torn line.

            def attempt() -> None:
                with disk.open(name, "ab") as file:
                    file.write(next(attempts))

            self._output.request("append to", name, attempt)
        else:
            self._contents += line
            if time.monotonic() - self._synced_at > _UPLOAD_SECONDS:
                self.sync()

    def sync(self) -> None:
        """Makes the appended summaries durable. Call it before committing the record that covers them."""
        if self._file and not self._is_synced:
            if not self._output.can_append:
                self._output.write(self._file, bytes(self._contents))
            self._output.sync(self._file)
            self._is_synced, self._synced_at = True, time.monotonic()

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
        return list(islice(self.newest_first(), limit))[::-1]

    def newest_first(self) -> Iterator[Summary]:
        """Holds one day at a time."""
        for name in reversed(self._files()):
            yield from reversed(self._read_day(name))

    def _files(self) -> list[str]:
        return [f"{_FOLDER}/{day:08}.jsonl" for day in self._output.numbered(_FOLDER, ".jsonl")]

    def _read_day(self, name: str) -> list[Summary]:
        from ps_trainer.store import upgrade  # it loads NumPy, whose threads a command must limit first

        by_start = {}
        for line in self._output.read_or_empty(name).splitlines():
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # A torn line.
                summary = json.loads(line)
                refuse_newer(self._output.path(name), version := summary.pop("version"), VERSION)
                by_start[int(summary["start"])] = upgrade.summary(version, summary)
        return [by_start[start] for start in sorted(by_start)]


def _file_of(minute: int) -> str:
    return f"{_FOLDER}/{to_datetime(minute):%Y%m%d}.jsonl"


def _encode(summaries: Iterable[Summary]) -> bytes:
    return "".join(json.dumps({"version": VERSION, **summary}) + "\n" for summary in summaries).encode()
