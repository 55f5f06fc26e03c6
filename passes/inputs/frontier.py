"""Tells a hole in the data from the end of what has been delivered so far."""

from passes.inputs.lookups import first_stored
from passes.inputs.template import Template
from ps_trainer.config.data import DataSettings

_NEAR, _FAR = 24, 168  # how many partitions one look covers: right after the missing one, and further on


class Frontier:
    def __init__(self) -> None:
        self._delivered = 0  # the start of the latest partition that was seen
        self._cursor = 0  # where the search of a long hole goes on

    def is_past(self, start: int, path: str, data: DataSettings, now_minute: int) -> bool:
        """Whether another partition exists from this start on. A long hole takes several calls to cross."""
        if self._delivered > start:
            return True
        step, templates = data.partition_minutes, [Template(each) for each in data.path]
        if not start + _NEAR * step <= self._cursor <= now_minute:
            self._cursor = start + _NEAR * step
        near = range(start, start + _NEAR * step, step)
        far = range(self._cursor, min(self._cursor + _FAR * step, now_minute + 1), step)
        self._cursor += _FAR * step
        starts = {each.name(minute).rstrip("/"): minute for minute in (*near, *far) for each in templates}
        if found := first_stored(starts.keys() - {path.rstrip("/")}, data):
            self._delivered = starts[found]
        return found is not None
