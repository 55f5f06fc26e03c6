"""Each pass's summary, as a line of JSON in metrics/DAY.jsonl.

A store that cannot append gets the new lines as a numbered *part*. Every so many parts are merged into one,
and all into the day's file when the day or the run ends. So no line is uploaded more than three times.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import Any

from ps_trainer.clock import to_datetime
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, refuse_newer

_FOLDER, _PARTS = "metrics", "metrics/parts"
_PART = re.compile(r"(\d{8})-\d{6}\.jsonl")
_MERGED_AT_ONCE = 60  # parts
_UPLOAD_SECONDS = 2.0

Summary = dict[str, Any]
"""What the pass loop records of one pass, as `status --json` lists it."""


class History:
    """Reads and appends summaries. A summary is identified by "start", the first minute of its pass.

    Only the holder of the lease writes.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self._day: str | None = None  # that is being appended to
        self._is_synced, self._synced_at = True, float("-inf")
        # For a store that cannot append:
        self._pending: list[bytes] = []
        self._last_part = 0
        self._unmerged: list[str] = []

    def append(self, summary: Summary) -> None:
        day, line = _day_of(summary["start"]), _encode([summary])
        if day != self._day:
            self._close_days()
            self._day = day
            if self._output.can_append and self._output.read_or_empty(_file_of(day))[-1:] not in (b"", b"\n"):
                line = b"\n" + line  # A crash tore the last line.
        self._is_synced = False
        if (disk := self._output.disk) and self._output.can_append:
            attempts = chain([line], repeat(b"\n" + line))  # An attempt that fails may leave a torn line.

            def attempt() -> None:
                with disk.open(_file_of(day), "ab") as file:
                    file.write(next(attempts))

            self._output.request("append to", _file_of(day), attempt)
        else:
            self._pending.append(line)
            if summary.get("day_metrics"):  # Only the last pass of a day or of a run has them.
                self._close_days()
            elif time.monotonic() - self._synced_at > _UPLOAD_SECONDS:
                self.sync()

    def sync(self) -> None:
        """Makes the appended summaries durable. Call it before committing the record that covers them."""
        if not self._day or self._is_synced:
            return
        if self._output.can_append:
            self._output.sync(_file_of(self._day))
        else:
            self._unmerged.append(self._write_part(self._pending))
            self._pending = []
            if len(self._unmerged) >= _MERGED_AT_ONCE:
                self._write_part(map(self._output.read_or_empty, self._unmerged))
                self._remove(self._unmerged)
                self._unmerged = []
        self._is_synced, self._synced_at = True, time.monotonic()

    def rewind(self, minute: int) -> None:
        """Forgets the passes that start at that minute or later."""
        self._close_days()
        for day in reversed(self._days()):
            if day < _day_of(minute):
                return
            summaries = self._read_day(day, [])
            kept = [summary for summary in summaries if summary["start"] < minute]
            if not kept:
                self._output.remove(_file_of(day))
            elif len(kept) < len(summaries):
                self._output.write(_file_of(day), _encode(kept))

    def read(self, limit: int | None = None) -> list[Summary]:
        """The summaries of the last `limit` passes, oldest first."""
        return list(islice(self.newest_first(), limit))[::-1]

    def newest_first(self) -> Iterator[Summary]:
        """Holds one day at a time."""
        parts = self._parts()  # These are listed first, since a merge moves their lines into a day's file.
        for day in sorted({*parts, *self._days()}, reverse=True):
            summaries = self._read_day(day, own := parts.get(day, []))
            while own and not set(own) <= set(own := self._parts().get(day, [])):  # A merge removed some.
                summaries = self._read_day(day, own)
            yield from reversed(summaries)

    def _write_part(self, lines: Iterable[bytes]) -> str:
        name = f"{_PARTS}/{self._day}-{self._last_part + 1:06}.jsonl"
        self._output.write(name, b"".join(lines))
        self._last_part += 1
        return name

    def _close_days(self) -> None:
        """Merges all parts into their days' files, also those that an earlier run has left."""
        self.sync()
        for day, parts in self._parts().items():
            self._output.write(_file_of(day), _encode(self._read_day(day, parts)))
            self._remove(parts)
        self._day, self._last_part, self._unmerged = None, 0, []

    def _remove(self, parts: Iterable[str]) -> None:
        """Oldest first, so that a crash leaves no part whose lines a removed one had replaced."""
        for name in parts:
            self._output.remove(name)

    def _days(self) -> list[str]:
        return [f"{day:08}" for day in self._output.numbered(_FOLDER, ".jsonl")]

    def _parts(self) -> dict[str, list[str]]:
        """By day, oldest first."""
        parts: dict[str, list[str]] = {}
        for match in filter(None, map(_PART.fullmatch, self._output.list(_PARTS))):
            parts.setdefault(match[1], []).append(f"{_PARTS}/{match[0]}")
        return parts

    def _read_day(self, day: str, parts: Sequence[str]) -> list[Summary]:
        from ps_trainer.store import upgrade  # it loads NumPy, whose threads a command must limit first

        by_start = {}
        for name in _file_of(day), *parts:
            for line in self._output.read_or_empty(name).splitlines():
                with suppress(ValueError, KeyError, TypeError, AttributeError):  # A torn line.
                    summary = json.loads(line)
                    refuse_newer(self._output.path(name), version := summary.pop("version"), VERSION)
                    by_start[int(summary["start"])] = upgrade.summary(version, summary)
        return [by_start[start] for start in sorted(by_start)]


def _day_of(minute: int) -> str:
    return f"{to_datetime(minute):%Y%m%d}"


def _file_of(day: str) -> str:
    return f"{_FOLDER}/{day}.jsonl"


def _encode(summaries: Iterable[Summary]) -> bytes:
    return "".join(json.dumps({"version": VERSION, **summary}) + "\n" for summary in summaries).encode()
