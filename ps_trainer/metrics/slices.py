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
        """Returns the number of a value's tally, which is created if the name is new."""
        if name not in self.numbers and len(self.numbers) >= MOST_SLICES:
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
        if room := MOST_SLICES - len(self.by_id):
            in_order = ids[np.sort(firsts)].tolist()
            for id_ in [each for each in in_order if each in names and each not in self.by_id][:room]:
                self.by_id[id_] = self.number(names[id_])
        has_own = np.isin(distinct, np.array(list(self.by_id), np.uint64))
        numbers = np.full(len(distinct), 0 if has_own.all() else self.number(OTHER), np.uint16)
        numbers[has_own] = [self.by_id[id_] for id_ in distinct[has_own].tolist()]
        numbers = numbers[places]
        ends = np.bincount(numbers, minlength=len(self.tallies)).cumsum()
        by_value = np.split(np.argsort(numbers, kind="stable"), ends[:-1])
        for tally, rows in zip(self.tallies, by_value, strict=True):
            if len(rows):
                tally.add(labels[rows], scores[rows], weights[rows])
        return numbers
