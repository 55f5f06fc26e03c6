"""Turns messages into lines of JSON with their minutes. The text is kept, so no number loses a digit."""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from ps_trainer.clock import MINUTES_PER_DAY, minute_at
from ps_trainer.data.partition.times import NO_TIME, to_minutes, why_no_time
from ps_trainer.errors import UserError

_SCHEMA_ID_BYTES = 5  # Schema Registry's serializers put a zero and the schema's number before the JSON.
_YEAR_MINUTES = 366 * MINUTES_PER_DAY
_LINE_BREAKS = bytes.maketrans(b"\r\n", b"  ")  # Valid JSON has them only between its tokens.


class Rejection(NamedTuple):
    message: Message
    reason: str

    @property
    def line(self) -> bytes:
        text = (self.message.value() or b"").decode(errors="surrogateescape")
        place = {"partition": self.message.partition(), "offset": self.message.offset()}
        return json.dumps(place | {"reason": self.reason, "message": text}).encode()

    def __str__(self) -> str:
        return f"offset {self.message.offset()} of Kafka partition {self.message.partition()}: {self.reason}"


class ParsedMessages(NamedTuple):
    """The first three run in parallel. A tombstone, which has no value, is in none."""

    messages: list[Message]
    lines: list[bytes]
    minutes: list[int]
    rejections: list[Rejection]


@dataclass
class MessageParser:
    time_column: str | None  # None stands for the timestamp that Kafka keeps with a message.
    time_format: str | None
    zone: ZoneInfo

    def parse(self, messages: Sequence[Message], now: float, marked: int | None) -> ParsedMessages:
        """`marked` is the minute up to which the folder has its markers."""
        parsed, objects, times = ParsedMessages([], [], [], []), [], []
        for message in messages:
            if value := message.value():
                text = value[_SCHEMA_ID_BYTES:] if value[0] == 0 else value.removeprefix(codecs.BOM_UTF8)
                if isinstance(fields := _decode(text), dict):
                    objects.append((message, text.translate(_LINE_BREAKS).strip()))
                    times.append(fields.get(self.time_column) if self.time_column else message.timestamp()[1])
                else:
                    parsed.rejections.append(Rejection(message, "it is not a JSON object"))
        minutes = self._minutes(times)
        earliest, latest = _earliest(minutes, marked), minute_at(now, self.zone.key) + MINUTES_PER_DAY
        for (message, line), time, minute in zip(objects, times, minutes, strict=True):
            if earliest <= minute <= latest:
                parsed.messages.append(message)
                parsed.lines.append(line)
                parsed.minutes.append(minute)
            else:
                parsed.rejections.append(Rejection(message, self._why_rejected(time, minute, latest)))
        return parsed

    def _minutes(self, times: list[Any]) -> list[int]:
        texts = pa.array([str(time).encode(errors="replace") for time in times], pa.string())
        try:
            return to_minutes(texts, self.time_format, self.zone).tolist()
        except UserError:  # A date is ambiguous, which must cost only its own message.
            return [NO_TIME] if len(times) == 1 else [self._minutes([time])[0] for time in times]

    def _why_rejected(self, time: Any, minute: int, latest: int) -> str:
        if minute != NO_TIME:
            where = "a day ahead" if minute > latest else "a year before the other messages"
            return f"its time, {str(time)[:60]!r}, is more than {where}"
        if self.time_column:
            return why_no_time(time, self.time_column, self.time_format)
        return f"its timestamp, {time}, is no plausible time; see --time-column"


def _earliest(minutes: list[int], marked: int | None) -> int:
    """The first minute that no gap of a year parts from the markers, or else from most of the messages."""
    known = np.sort([minute for minute in minutes if minute != NO_TIME] or [0])
    anchor = marked or known[len(known) // 2]
    before = np.append(known[known < anchor], anchor)
    return int(before[np.flatnonzero(np.diff(before, prepend=-np.inf) > _YEAR_MINUTES)[-1]])


def _decode(text: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        try:
            return msgspec.json.decode(text)
        except msgspec.DecodeError:  # The slower decoder also takes the NaN that Python writes.
            return json.loads(text.decode())
    return None
