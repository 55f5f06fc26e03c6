"""Scores rows that lack a column which was added to the model after their caller was written.

A missing value would not do: a net that has always had the column has never learned what its absence means.
So the rows are scored with a few typical values of it, and get the weighted mean of those scores.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ps_trainer.data.features.subsets import Rearrangement, made_from
from ps_trainer.data.rows import Rows
from ps_trainer.spec import DataSpec

MOST_STAND_INS = 8
_MOST_CHOICES = 64  # that are remembered, each for one set of lacking columns

Net = Callable[[Rows], np.ndarray]


class _Choice(NamedTuple):
    values: Rows
    weights: np.ndarray
    put_in: Rearrangement  # takes the caller's rows, and as many rows of `values`


class StandIns:
    def __init__(self, data: DataSpec, sample: Rows | None) -> None:
        """`sample` holds recent values of the added features. It is None until the model has learned any."""
        self._data, self._sample = data, sample
        self._choices: dict[frozenset[str], _Choice] = {}

    def average(self, net: Net, rows: Rows, lacking: frozenset[str], score: Net) -> np.ndarray:
        """Calls `net` once, with one copy of all the rows after another. `score` tells the values apart."""
        if not (lacking and self._sample and len(rows)):
            return net(rows)
        choice = self._choices.get(lacking) or self._choose(lacking, score)
        if len(self._choices) < _MOST_CHOICES:
            self._choices[lacking] = choice
        values, weights, put_in = choice
        which_value, which_row = np.divmod(np.arange(len(values) * len(rows)), len(rows))
        results = net(put_in(rows.take(which_row), values.take(which_value)))
        results = results.reshape(len(values), -1, results.shape[1])
        return (weights[:, None, None] * results).sum(axis=0).astype(results.dtype)

    def _choose(self, lacking: frozenset[str], score: Net) -> _Choice:
        assert self._sample
        data, own = self._data, made_from(self._data, lacking)
        sample = Rearrangement(own, made_from(data, data.added))(self._sample)
        chosen, weights = representatives(score(Rearrangement(data, own)(sample))[:, 0])
        return _Choice(sample.take(chosen), weights, Rearrangement(data, data, own))


def representatives(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups similar scores. Returns the one nearest to the mean of each group, and the groups' shares.

    Groups go by both rank and size, so that the common values and the rare extreme ones all have some.
    """
    scores = np.nan_to_num(scores.astype(np.float64))
    by_rank = np.sort(scores).searchsorted(scores) / len(scores)
    by_size = (scores - scores.min()) / (np.ptp(scores) or 1)
    group = ((by_rank + by_size) / 2 * MOST_STAND_INS).astype(int)
    members = [np.flatnonzero(group == each) for each in np.unique(group)]
    chosen = [own[np.abs(scores[own] - scores[own].mean()).argmin()] for own in members]
    return np.array(chosen), np.array([len(own) for own in members]) / len(scores)


def lacking_note(place: str, lacking: frozenset[str]) -> str:
    names = ", ".join(f'"{name}"' for name in sorted(lacking))
    return (
        f"{place}: there is no {names}, which the model has gained. Typical values stand in, "
        "but real ones give better scores, and sooner"
    )
