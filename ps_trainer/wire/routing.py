"""Which server holds which of the dense weights, and which of them travel. Keys go by `keys.server_of`."""

from itertools import accumulate, pairwise

import numpy as np

from ps_trainer.models.stretches import stretches


def dense_slices(size: int, servers: int) -> list[slice]:
    return [slice(size * server // servers, size * (server + 1) // servers) for server in range(servers)]


class DenseSubset:
    """The weights of some parameters, which a message holds one after another without the others."""

    def __init__(self, offsets: np.ndarray, chosen: np.ndarray, own: slice) -> None:
        """`offsets` are where the parameters start in the whole net. The flat arrays hold its part `own`."""
        self._stretches = stretches(np.clip(offsets, own.start, own.stop) - own.start, chosen)
        self._packed = cut_by([each.stop - each.start for each in self._stretches])
        self.size = self._packed[-1].stop if self._packed else 0

    def pack(self, flat: np.ndarray) -> np.ndarray:
        """A copy of the chosen weights."""
        return np.concatenate([flat[:0], *(flat[each] for each in self._stretches)])

    def unpack(self, packed: np.ndarray, into: np.ndarray) -> np.ndarray:
        for stretch, source in zip(self._stretches, self._packed, strict=True):
            into[stretch] = packed[source]
        return into


def cut_by(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
