"""Where some of a net's parameters lie in its flat weights."""

from itertools import groupby

import numpy as np


def stretches(edges: np.ndarray, chosen: np.ndarray) -> list[slice]:
    """Parameter i is [edges[i], edges[i + 1]). Chosen neighbours share a slice, so usually there is one."""
    found, start = [], 0
    for is_chosen, run in groupby(chosen.tolist()):
        stop = start + len(list(run))
        if is_chosen and edges[start] < edges[stop]:
            found.append(slice(int(edges[start]), int(edges[stop])))
        start = stop
    return found
