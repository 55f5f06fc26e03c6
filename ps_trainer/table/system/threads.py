"""Shares the keys of a large request among several threads. The kernels release the GIL."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise

LEAST_KEYS = 4096  # per thread; for fewer keys, waking a thread costs more than it saves


class Threads:
    def __init__(self, count: int = 1) -> None:
        self._count = count
        self._others = ThreadPoolExecutor(count - 1, "table") if count > 1 else None

    def share(self, keys: int, work: Callable[[slice], object]) -> None:
        """Calls `work` for slices that cover the keys. No key's result may depend on another's."""
        parts = min(self._count, keys // LEAST_KEYS)
        if self._others is None or parts < 2:
            work(slice(None))
            return
        own, *rest = (slice(*ends) for ends in pairwise(keys * part // parts for part in range(parts + 1)))
        others = [self._others.submit(work, part) for part in rest]
        try:
            work(own)
        finally:
            wait(others)
        for other in others:
            other.result()
