"""The served dense net, which is a moving average of the trained one."""

from typing import Any

import numpy as np

from ps_trainer.models.stretches import stretches

_YOUNG_SHARE = 0.25  # a young model changes fast, so it is averaged over only this share of its steps


class MovingAverage:
    """Averages [start, stop) of the flat weights, in which parameter i is [offsets[i], offsets[i + 1])."""

    def __init__(self, horizon: int, offsets: np.ndarray, start: int, stop: int) -> None:
        self._horizon, self._edges = horizon, np.clip(offsets, start, stop) - start

    @np.errstate(all="ignore")  # the guard reports weights that are not finite
    def update(self, average: Any, weights: Any, used: np.ndarray, age: int, steps: int = 1) -> None:
        """Follows so many `steps` of a net that had taken `age` before. It takes arrays or tensors.

        A parameter that is not `used` keeps its average, so that freezing it also freezes what is served.
        """
        kept = (1 - 1 / min(self._horizon, 1 + _YOUNG_SHARE * int(age))) ** steps
        for stretch in stretches(self._edges, used):
            part, latest = average[stretch], weights[stretch]
            part -= latest
            part *= kept
            part += latest
