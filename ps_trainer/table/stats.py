"""Each key's recent rows as decayed counts, and the model's inputs that are made of them.

A pass reads the counts as they were when it began. Its own rows wait in a key's pending sums until it ends.
So no row sees its own label, and training sees nothing fresher than serving can. Counts are decayed when
they are read, so a key that a pass does not touch is not written.
"""

import math
from typing import NamedTuple

import numpy as np

from ps_trainer.kernels import kernel
from ps_trainer.spec import ModelSpec

# A key's counts: the pass count at its last update, its residual, its shows and clicks by half-life, and the
# pass count at its first update.
_STAMP, _RESIDUAL, _SHOWS = range(3)
# Three pending sums follow the counts: of the row weights, the weighted labels and the weighted residuals.
PENDING = 3

_SHARE_OF_A_FULL_PASS = 0.25  # of the usual rows, from which a pass ages the counts in full
_PRIOR_ROWS = 4.0  # a key's rate is smoothed as if it had this many more rows at the overall rate
_PRIOR_CURVATURE = 1.5  # smooths a key's residual towards 0
_SHOWS_SCALE, _ABSENCE_SCALE = 0.1, 0.25
_NOVELTY_POWER = -0.3  # a log of an id's age would grow for ever, and let the net learn the date
_MOST_HALF_LIVES = 64  # by which a count is decayed; more would give denormals, which are slow
_LIMIT = 8.0  # rates and residuals are clipped to this, since a regression's labels may have outliers


class Baseline(NamedTuple):
    """The decayed sums of all rows, which each key is compared with."""

    half_lives: tuple[float, ...]  # in passes, shortest first
    passes: float  # the number of completed passes, by which counts decay; see `after`
    sums: np.ndarray  # float64 [half-lives, 3]: of the weight, the label and its square

    @staticmethod
    def empty(half_lives: tuple[float, ...]) -> "Baseline":
        return Baseline(half_lives, 0, np.zeros((len(half_lives), 3)))

    def after(self, sums: np.ndarray) -> "Baseline":
        """The baseline after a pass whose rows have these `label_sums`.

        A pass with far fewer rows than usual counts as only a part of one, and an empty pass as none. Counts
        would otherwise decay to values that the net has never seen, with no rows to learn those from.
        """
        half_lives, step = np.array(self.half_lives), float(sums[0] > 0)
        if step and len(half_lives) and self.sums[0, 0]:
            usual = self.sums[0, 0] * (1 - 0.5 ** (1 / half_lives[0])) or self.sums[0, 0] / self.passes
            step = min(float(sums[0] / (_SHARE_OF_A_FULL_PASS * usual)), 1.0)
        return self._replace(
            passes=self.passes + step, sums=self.sums * 0.5 ** (step / half_lives[:, None]) + sums
        )

    def carried_to(self, half_lives: tuple[float, ...]) -> "Baseline":
        """The baseline for other half-lives. The sums of one that succeeds none start at zero."""
        known = dict(zip(successors(self.half_lives, half_lives), self.sums, strict=True))
        sums = [known.get(each, np.zeros(3)) for each in half_lives]
        return Baseline(half_lives, self.passes, np.array(sums).reshape(-1, 3))


def count_width(half_lives: tuple[float, ...]) -> int:
    return _SHOWS + 2 * len(half_lives) + 1 if half_lives else 0


def successors(old: tuple[float, ...], new: tuple[float, ...]) -> tuple[float, ...]:
    """For each old half-life, the one that takes over its counts and weights, if it is among the new.

    If there are equally many, each takes the place of an old one. Otherwise only an unchanged one does.
    """
    return new if len(old) == len(new) else old


def label_sums(labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The sums of these rows' weights, weighted labels and weighted squared labels."""
    label = labels[:, 0].astype(np.float64)
    weight = np.ones(len(label)) if weights is None else weights.astype(np.float64)
    weight, label = weight[known := ~np.isnan(label)], label[known]
    return np.array([weight.sum(), weight @ label, weight @ label**2])


def decayed_clicks(counts: np.ndarray, baseline: Baseline) -> np.ndarray:
    """The keys' clicks as of the baseline's last pass: [keys, half-lives]."""
    clicks = counts[:, _SHOWS + 1 : _SHOWS + 2 * len(baseline.half_lives) : 2]
    return clicks * 0.5 ** ((baseline.passes - counts[:, :1]).clip(0) / np.array(baseline.half_lives))


def settle(stored: np.ndarray, rows: np.ndarray, half_lives: tuple[float, ...], passes: float | None) -> None:
    """Moves these rows' pending sums into their counts. `passes` includes the one that has just ended.

    With None, the sums are dropped.
    """
    if passes is None:
        stored[rows, -PENDING:] = 0
        return
    _settle(stored, rows, 1 / np.array(half_lives, np.float32), np.float32(passes))


class InputReader:
    """Turns keys' counts into inputs, for one pass or one dump. A key without counts gives zeros."""

    def __init__(self, spec: ModelSpec, baseline: Baseline) -> None:
        self._decay_rates = 1 / np.array(baseline.half_lives, np.float32)  # in half-lives per pass
        self._passes, self._width = np.float32(baseline.passes), len(spec.stats_inputs)
        weight, label, square = baseline.sums[baseline.sums[:, 0].argmax()] if self._width else np.zeros(3)
        # Only labels beyond 0 and 1 have larger squares. Such grades have a mean, and no rate.
        if regression := spec.data.regressions[0] or bool(square > 1.0001 * label):
            overall = label / weight if weight else 0.0
            variance = square / weight - overall**2 if weight else 0.0
            self._deviation = np.float32(max(math.sqrt(max(variance, 0)), 1e-4 * abs(overall), 1e-20))
        else:
            overall, self._deviation = (label + 0.5) / (weight + 1), np.float32(0)
        means = (baseline.sums[:, 1] + _PRIOR_ROWS * overall) / (baseline.sums[:, 0] + _PRIOR_ROWS)
        self._means = (means if regression else means.clip(1e-6, 1 - 1e-6)).astype(np.float32)
        # A pair's rates are compared with the long-run rate, so that the model also sees all rates move.
        self._means_of_pairs = np.full_like(self._means, self._means[-1]) if spec.pairs else None

    def read(self, counts: list[np.ndarray]) -> list[np.ndarray]:
        """Both lists are by group of tables. If there are pairs, the last group is theirs."""
        inputs = [np.zeros((len(each), self._width), np.float32) for each in counts]
        for group in range(len(counts)) if self._width else ():
            is_of_pairs = self._means_of_pairs is not None and group == len(counts) - 1
            means = self._means_of_pairs if is_of_pairs else self._means
            _read(counts[group], self._decay_rates, self._passes, means, self._deviation, inputs[group])
        return inputs


def carry_over(
    stored: np.ndarray, old: tuple[float, ...], new: tuple[float, ...], passes: float
) -> np.ndarray:
    """Counts and pending sums for other half-lives. Those of one that succeeds none start at zero.

    A successor's counts are scaled so that they read now, after so many `passes`, as the old ones do.
    """
    if old == new:
        return stored
    carried = np.zeros((len(stored), count_width(new) + PENDING), np.float32)
    carried[:, _STAMP], carried[:, -PENDING - 1 :] = stored[:, _STAMP], stored[:, -PENDING - 1 :]
    absence = (np.float32(passes) - stored[:, _STAMP, None]).clip(0)
    for source, (before, now) in enumerate(zip(old, successors(old, new), strict=True)):
        if now in new:
            factor = np.exp2(np.minimum(absence / now, _MOST_HALF_LIVES) - absence / before)
            start, target = _SHOWS + 2 * source, _SHOWS + 2 * new.index(now)
            carried[:, target : target + 2] = factor * stored[:, start : start + 2]
            if start == target == _SHOWS:
                carried[:, _RESIDUAL] = factor[:, 0] * stored[:, _RESIDUAL]
    return carried


@kernel
def _settle(stored: np.ndarray, rows: np.ndarray, decay_rates: np.ndarray, passes: np.float32) -> None:
    for row in rows:
        key = stored[row]
        weight, label, residual = key[-3], key[-2], key[-1]
        if weight == 0:
            continue
        for h in range(len(decay_rates)):
            kept, shows = np.exp2((key[_STAMP] - passes) * decay_rates[h]), _SHOWS + 2 * h
            key[shows], key[shows + 1] = kept * key[shows] + weight, kept * key[shows + 1] + label
            if h == 0:
                key[_RESIDUAL] = kept * key[_RESIDUAL] + residual
        if key[_STAMP] == 0:
            key[-4] = passes
        key[_STAMP] = passes
        key[-3] = key[-2] = key[-1] = 0


@kernel
def _read(
    counts: np.ndarray,
    decay_rates: np.ndarray,
    passes: np.float32,
    means: np.ndarray,
    deviation: np.float32,
    inputs: np.ndarray,
) -> None:
    """`deviation` is the standard deviation of a regression's labels, and 0 for binary labels."""
    one, prior, limit, size = np.float32(1), np.float32(_PRIOR_ROWS), np.float32(_LIMIT), len(decay_rates)
    for i in range(len(counts)):
        key = counts[i]
        if key[_STAMP] == 0:
            continue
        for h in range(size):
            age = (passes - key[_STAMP]) * decay_rates[h]
            kept = np.exp2(-min(age, np.float32(_MOST_HALF_LIVES))) if age > 0 else one
            shows, clicks, mean = kept * key[_SHOWS + 2 * h], kept * key[_SHOWS + 2 * h + 1], means[h]
            if deviation:
                spread = (shows + prior) * deviation
                rate = (clicks - shows * mean) / spread
            else:
                spread = shows * mean * (one - mean) + np.float32(_PRIOR_CURVATURE)
                misses = max(shows - clicks, np.float32(0))
                rate = np.log((clicks / mean + prior) / (misses / (one - mean) + prior))
            inputs[i, h] = np.float32(_SHOWS_SCALE) * np.log(one + shows)
            inputs[i, size + h] = min(max(rate, -limit), limit)
            if h == 0:
                inputs[i, 2 * size] = min(max(kept * key[_RESIDUAL] / spread, -limit), limit)
        if inputs.shape[1] > 2 * size + 1:  # the model takes ages
            age, absence = passes - key[_SHOWS + 2 * size], passes - key[_STAMP]
            inputs[i, 2 * size + 1] = (
                np.exp(np.float32(_NOVELTY_POWER) * np.log(one + age)) if age > 0 else one
            )
            inputs[i, 2 * size + 2] = np.float32(_ABSENCE_SCALE) * np.log(one + absence) if absence > 0 else 0
