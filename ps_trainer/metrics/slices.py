"""A tally for each value of a column, up to a bounded number of values."""

from collections.abc import Mapping

import numpy as np

from ps_trainer.data.rows import MOST_SLICES
from ps_trainer.metrics.tally import Tally

OTHER = "(other)"


class Slices:
    """Values are numbered in the order in which they appear. Those past the limit share the name `OTHER`."""

    def __init__(self, blank: Tally) -> None:
        self._blank = blank
        self.numbers: dict[str, int] = {}  # by name
        self.tallies: list[Tally] = []
        self.by_id: dict[int, int] = {}  # the numbers of the ids that have a tally of their own

    def number(self, name: str) -> int:
        """Starts a tally for a new name. Once one value had no room none gets any, so each tally is whole."""
        if name not in self.numbers and (len(self.numbers) >= MOST_SLICES or OTHER in self.numbers):
            name = OTHER
        if name not in self.numbers:
            self.numbers[name] = len(self.tallies)
            self.tallies.append(self._blank.emptied())
        return self.numbers[name]

    def add(
        self,
        ids: np.ndarray,
        names: Mapping[int, str],
        labels: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Returns the number of each row's value."""
        distinct, firsts, places = np.unique(ids, return_index=True, return_inverse=True)
        known = np.array(list(self.by_id), np.uint64)
        for id_ in ids[np.sort(firsts[~np.isin(distinct, known)])[: MOST_SLICES + 1]].tolist():
            number = self.number(names.get(id_, OTHER))
            if number != self.numbers.get(OTHER):
                self.by_id[id_] = number
        numbers = np.full(len(distinct), self.numbers.get(OTHER, 0), np.uint16)
        own = np.flatnonzero(np.isin(distinct, np.array(list(self.by_id), np.uint64)))
        numbers[own] = [self.by_id[id_] for id_ in distinct[own].tolist()]
        numbers = numbers[places]
        ends = np.bincount(numbers, minlength=len(self.tallies)).cumsum()
        for tally, rows in zip(
            self.tallies, np.split(np.argsort(numbers, kind="stable"), ends), strict=False
        ):
            if len(rows):
                tally.add(labels[rows], scores[rows], weights[rows])
        return numbers
