"""The loop that reads a topic, holds its rows for a while, and commits them with the markers that are due."""

import logging
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field
from threading import Event
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from ps_trainer.clock import MINUTES_PER_DAY, end_timestamp
from ps_trainer.data.partition.folder import rejected_name
from ps_trainer.data.waste import MOST_LINES
from ps_trainer.errors import Failure, UserError
from ps_trainer.kafka.connection import Connection
from ps_trainer.kafka.journal import CopyState, Journal
from ps_trainer.kafka.messages import MessageParser
from ps_trainer.kafka.readiness import DELAY_MESSAGES, LONGEST_QUIET, Markers, Span, Watermark
from ps_trainer.kafka.topic import Batch, TopicReader

log = logging.getLogger("ps_trainer")

HELD_BYTES = 32 << 20
# Markers are written at most so often, which keeps files large while catching up. Late files come so long
# after their commit's markers, since a job that finds a fresh one holds up its pass to see that it is whole.
PAUSE_SECONDS = 5.0


@dataclass
class MessageCounts:
    rows: int = 0
    late: int = 0  # of those rows
    tombstones: int = 0
    rejected: int = 0
    markers: int = 0


@dataclass
class _Held:
    """What has been read since the last commit."""

    rows: defaultdict[int, list[bytes]] = field(default_factory=lambda: defaultdict(list))  # by partition
    rejected: list[bytes] = field(default_factory=list)
    first_rejected: str = ""
    size: int = 0


class TopicCopier:
    """`state` is the journal's, or that of a new folder."""

    def __init__(self, connection: Connection, journal: Journal, state: CopyState, follows: bool) -> None:
        self._connection, self._journal, self._follows = connection, journal, follows
        self.state, self.counts, self._layout = state, MessageCounts(), state.layout
        self._parser = MessageParser(state.time_column, state.time_format, ZoneInfo(state.layout.timezone))
        self._watermark = Watermark(state.layout.timezone, state.delay)
        self._held, self._positions = _Held(), state.positions
        self._committed_at, self._marked_at = time.monotonic(), -math.inf

    def run(self, stopping: Event) -> None:
        """Ends on a stop or, unless it follows, when it has read what the topic held at the start."""
        is_proven = self._follows and self._journal.state is not None
        if self._follows:
            log.info("following %s", self._connection.url)
        with TopicReader(self._connection, self._positions, stopping, is_proven) as reader:
            while batch := self._read(reader):
                self._take(batch)
                has_all = reader.has_reached_first_ends
                self._refuse_if_all_are_rejected(has_all)
                if has_all and not self._follows:
                    return self._end(self._time_at_end())
                passed = self._watermark.time(self._watermark.delay)
                if self._is_due(passed):
                    self._commit(passed)
                if time.monotonic() >= self._marked_at + PAUSE_SECONDS:
                    self._journal.finish()
        return self._end(0)

    def _read(self, reader: TopicReader) -> Batch | None:
        try:
            return reader.read()
        except Failure:
            self._end(0)  # The broker may no longer have the messages that are held.
            raise

    def _take(self, batch: Batch) -> None:
        held, step = self._held, self._layout.minutes
        for number, messages in batch.messages.items():
            parsed = self._parser.parse(messages, batch.time, self.state.markers.end)
            for line, minute in zip(parsed.lines, parsed.minutes, strict=True):
                held.rows[minute - minute % step].append(line)
            rejected = [each.line for each in parsed.rejections]
            held.rejected += rejected
            held.first_rejected = held.first_rejected or str(next(iter(parsed.rejections), ""))
            held.size += sum(map(len, parsed.lines + rejected))
            self.counts.tombstones += len(messages) - len(parsed.lines) - len(rejected)
            timestamps = [
                min(each.timestamp()[1] / 1e3, batch.time) for each in parsed.messages[-DELAY_MESSAGES:]
            ]
            self._watermark.note_messages(number, parsed.minutes, timestamps)
        self._positions = batch.positions
        offsets = {number: position.offset for number, position in batch.positions.items()}
        self._watermark.note_offsets(batch.time, offsets, batch.ends)

    @property
    def _has_only_rejected(self) -> bool:
        """Then the options are probably wrong, and a commit would keep the next run from these messages."""
        return bool(self._held.rejected) and not self._held.rows and self.state.markers == Markers()

    def _refuse_if_all_are_rejected(self, has_all: bool) -> None:
        count = len(self._held.rejected)
        is_certain = self._held.size >= HELD_BYTES or (has_all and (not self._follows or count > MOST_LINES))
        if self._has_only_rejected and is_certain:
            raise UserError(
                f"{self._connection.url}: none of {count:,} messages is a JSON object with a time. "
                f"The first is at {self._held.first_rejected}"
            )

    def _is_due(self, passed: float) -> bool:
        now, held = time.monotonic(), self._held
        if self._journal.state is None and self._connection.reset == "latest":
            return True  # After a kill, the topic's end would be another.
        if now >= self._marked_at + PAUSE_SECONDS and self._advance(passed)[1]:
            return True
        is_old = now >= self._committed_at + _held_seconds(self._layout.minutes)
        return held.size >= HELD_BYTES or (is_old and held.size > 0)

    def _advance(self, passed: float) -> tuple[Markers, list[Span]]:
        return self.state.markers.advance(self._held.rows, passed, self._layout)

    def _time_at_end(self) -> float:
        """No later message is awaited, so the last row's partition is ready if its time is over."""
        newest = max([*self._held.rows, *self.state.markers.ahead], default=0)
        its_end = end_timestamp(newest + self._layout.minutes, self._layout.timezone)
        return max(self._watermark.time(self._watermark.delay), min(its_end, self._watermark.time(0)))

    def _end(self, passed: float) -> None:
        if self._positions != self.state.positions or self._advance(passed)[1]:
            self._commit(passed)
        self._journal.finish()

    def _commit(self, passed: float) -> None:
        if self._has_only_rejected:
            return
        held, before, name = self._held, self.state.markers, self._journal.file_name
        files, late_files, late = dict[str, str](), dict[str, str](), 0
        for start, lines in held.rows.items():
            is_late = before.is_late(start)
            (late_files if is_late else files)[f"{self._layout.name(start)}/{name}"] = _text(lines)
            late += len(lines) * is_late
        rejected = f"{rejected_name(int(time.time() // 60))}/{name}"
        if held.rejected:
            files[rejected] = _text(held.rejected)
        markers, spans = self._advance(passed)
        state = replace(self.state, positions=self._positions, markers=markers, delay=self._watermark.delay)
        self._journal.commit(state, files, late_files, spans)
        self.state, self._held, self._committed_at = state, _Held(), time.monotonic()
        if spans:
            self._marked_at = self._committed_at
        self._report(held, late, rejected, spans, before.end)

    def _report(self, held: _Held, late: int, rejected: str, spans: list[Span], marked: int | None) -> None:
        rows, name, step = sum(map(len, held.rows.values())), self._layout.name, self._layout.minutes
        self.counts.rows += rows
        self.counts.late += late
        self.counts.rejected += len(held.rejected)
        for start, end in spans:
            self.counts.markers += (end - start) // step
            if marked not in (None, start):
                log.warning(
                    "no message lies between %s and %s, over %d days, so those partitions get no markers; "
                    "a job needs data.on_missing: skip, or passes.days that start after them",
                    *(name(marked), name(start), LONGEST_QUIET // MINUTES_PER_DAY),
                )
            marked = end
        if held.rejected:
            text = "%s holds rejected messages (%d). The first is at %s"
            log.warning(text, rejected, len(held.rejected), held.first_rejected)
        if self._follows and (rows or spans):
            ready = f"ready up to {name(marked - step)}" if marked else "no partition is ready yet"
            log.info("rows %d  late %d  %s", rows, late, ready)


def _held_seconds(minutes: int) -> float:
    """For so long rows are held at most. A partition of an hour or more gets about sixty files."""
    return max(30, minutes)


def _text(lines: list[bytes]) -> str:
    return b"\n".join([*lines, b""]).decode()
