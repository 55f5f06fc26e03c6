"""Counts and logs the callers that do not send a column yet which was added to the model."""

import logging
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ps_trainer.serving.stand_ins import lacking_note

log = logging.getLogger("ps_trainer")

_NAMED = 256  # so many pairs of a caller and a column get a count of their own in one process
_LETTERS = 100  # of a label
_REMINDER_SECONDS = 600.0
_LABELS = ("column", "address", "agent")
_OTHERS = "other", "other"

CALLER_COUNTS = np.dtype(([*((name, f"U{_LETTERS}") for name in _LABELS), ("requests", "f8")], 2 * _NAMED))


class LaggingCallers:
    def __init__(self, counts: np.ndarray) -> None:
        """`counts` is this process's CALLER_COUNTS, in shared memory."""
        self._counts, self._requests = counts, counts["requests"]
        self._places: dict[tuple[str, str, str], int] = {}
        self._logged: set[tuple[frozenset[str], str, str]] = set()
        self._logged_since = time.monotonic()

    def count(self, lacking: frozenset[str], address: str, agent: str) -> None:
        agent = agent[:_LETTERS].encode("unicode_escape").decode()[:_LETTERS]
        for column in lacking:
            if (key := (column, address, agent)) not in self._places and len(self._places) >= _NAMED:
                key = column, *_OTHERS
            if key not in self._places and len(self._places) < len(self._counts):
                self._counts[len(self._places)] = *key, 0
                self._places[key] = len(self._places)
            if key in self._places:
                self._requests[self._places[key]] += 1
        self._log(lacking, address, agent)

    def _log(self, lacking: frozenset[str], address: str, agent: str) -> None:
        if time.monotonic() > self._logged_since + _REMINDER_SECONDS:
            self._logged, self._logged_since = set(), time.monotonic()
        if (lacking, address, agent) not in self._logged and len(self._logged) < _NAMED:
            self._logged.add((lacking, address, agent))
            log.warning(lacking_note(f"the requests of {address} ({agent or 'no User-Agent'})", lacking))


def totals(counts: np.ndarray) -> Iterable[tuple[dict[str, str], float]]:
    """The labels of each caller and column, with its requests to all processes."""
    summed = Counter[tuple[str, ...]]()
    for *labels, requests in counts[counts["requests"] > 0].tolist():
        summed[tuple(labels)] += requests
    return ((dict(zip(_LABELS, labels, strict=True)), requests) for labels, requests in summed.items())
