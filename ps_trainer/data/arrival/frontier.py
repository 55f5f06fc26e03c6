"""Tells a hole in the data from the end of what has been delivered so far."""

from collections.abc import Sequence

from ps_trainer.data.arrival.lookups import first_stored
from ps_trainer.data.arrival.template import Template
from ps_trainer.data.files import Listable

_NEAR, _FAR = 24, 168  # how many partitions one look covers: right after the missing one, and further on


class Frontier:
    def __init__(self) -> None:
        self._delivered = 0  # the start of the latest partition that was seen
        self._cursor = 0  # where the search of a long hole goes on

    def is_past(
        self, start: int, path: str, templates: Sequence[Template], step: int, data: Listable, now_minute: int
    ) -> bool:
        """Whether another partition exists from this start on. A long hole takes several calls to cross.

        `step` is the length of a partition in minutes.
        """
        if self._delivered > start:
            return True
        if not start + _NEAR * step <= self._cursor <= now_minute:
            self._cursor = start + _NEAR * step
        near = range(start, start + _NEAR * step, step)
        far = range(self._cursor, min(self._cursor + _FAR * step, now_minute + 1), step)
        self._cursor += _FAR * step
        starts = {each.name(minute).rstrip("/"): minute for minute in (*near, *far) for each in templates}
        if found := first_stored(starts.keys() - {path.rstrip("/")}, data):
            self._delivered = starts[found]
        return found is not None
