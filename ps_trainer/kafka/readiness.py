"""Decides which partitions are ready. All is pure: times are Unix times, and minutes are the folder's."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

import msgspec

from ps_trainer.clock import MINUTES_PER_DAY, end_timestamp, minute_at
from ps_trainer.data.partition.folder import Layout

GRACE_SECONDS = 2.0  # that a message may take from its producer to the broker without being late
LONGEST_QUIET = 31 * MINUTES_PER_DAY  # A longer gap gets no markers, or one wrong clock could cause millions.
# Medians are taken over so many of the latest messages, so that a few with wrong times change nothing.
PROGRESS_MESSAGES, DELAY_MESSAGES = 100, 15
_RECENT_SECONDS = 10.0

Span = tuple[int, int]  # the minutes [start, end)


class Watermark:
    """Follows the time that every Kafka partition has passed.

    One that is behind has come as far as its latest messages. One that has been read to where it ended at
    some moment has passed that moment, less the `delay` with which the topic's messages arrive.
    """

    def __init__(self, timezone: str, delay: float) -> None:
        self._timezone, self._now = timezone, 0.0
        self._delays = deque([(0.0, delay)] if delay else [], DELAY_MESSAGES)  # with their arrivals
        self._minutes = defaultdict[int, deque[int]](lambda: deque(maxlen=PROGRESS_MESSAGES))
        self._caught_up: dict[int, float] = {}
        self._awaited: dict[int, tuple[float, int]] = {}  # a moment, and the offset that was the end then

    @property
    def delay(self) -> float:
        """How long after the end of their minute messages still come, as they do from a slow pipeline."""
        if not self._delays:
            return 0.0
        # A few live messages after a pause end the delay of the history that was sent before them.
        since = max(self._delays)[0] - _RECENT_SECONDS
        recent = median_low(delay for arrival, delay in self._delays if arrival >= since)
        return max(min(recent, median_low(delay for _, delay in self._delays)), 0.0)

    def note_messages(self, number: int, minutes: Sequence[int], timestamps: Sequence[float]) -> None:
        """Takes a Kafka partition's next messages, with Kafka's timestamps of the last `DELAY_MESSAGES`."""
        self._minutes[number].extend(minutes[-PROGRESS_MESSAGES:])
        for minute, timestamp in zip(minutes[-DELAY_MESSAGES:], timestamps, strict=True):
            arrival = max(timestamp, self._caught_up.get(number, 0))  # A producer may set any timestamp.
            self._delays.append((arrival, arrival - end_timestamp(minute + 1, self._timezone)))

    def note_offsets(self, now: float, offsets: Mapping[int, int], ends: Mapping[int, int]) -> None:
        """Takes how far each Kafka partition has been read, and where it ends now."""
        self._now, self._caught_up = now, {number: self._caught_up.get(number, 0) for number in ends}
        for number, end in ends.items():
            moment, awaited = self._awaited.setdefault(number, (now, end))
            if offsets[number] >= min(awaited, end):
                self._caught_up[number] = now if offsets[number] >= end else moment
                self._awaited[number] = now, end

    def time(self, delay: float) -> float:
        passed = (
            max(self._progress(number), moment - delay - GRACE_SECONDS)
            for number, moment in self._caught_up.items()
        )
        return max(min(self._now - GRACE_SECONDS, min(passed, default=0)), 0)

    def _progress(self, number: int) -> float:
        minutes = self._minutes[number]
        return end_timestamp(median_low(minutes), self._timezone) if len(minutes) == PROGRESS_MESSAGES else 0


class Markers(msgspec.Struct, frozen=True):
    """How far the folder is marked, by first minutes of partitions. The journal stores these fields."""

    end: int | None = None  # the first partition after the markers
    newest: int = 0  # the latest partition with rows that the markers have reached
    ahead: tuple[int, ...] = ()  # those with rows from `end` on

    def is_late(self, start: int) -> bool:
        return self.end is not None and start < self.end

    def advance(self, starts: Iterable[int], time: float, layout: Layout) -> tuple["Markers", list[Span]]:
        """Takes the partitions that have new rows, and returns the spans to mark once `time` has passed.

        Markers begin at the first row's midnight, and begin so again after a gap that is too long.
        """
        running = minute_at(time, layout.timezone) // layout.minutes * layout.minutes
        while end_timestamp(running, layout.timezone) > time:  # Daylight saving will repeat these minutes.
            running -= layout.minutes
        ahead = sorted({*self.ahead, *(start for start in starts if not self.is_late(start))})
        end, newest, spans = self.end, self.newest, []
        for newest in (start for start in ahead if start <= running):
            if end is None or newest - end > LONGEST_QUIET:
                end = newest - newest % MINUTES_PER_DAY
            spans.append((end, end := min(newest + layout.minutes, running)))
        if end is not None and end < running <= newest + LONGEST_QUIET:
            spans.append((end, end := running))
        markers = Markers(end, newest, tuple(start for start in ahead if start >= running))
        return markers, [span for span in spans if span[0] < span[1]]
