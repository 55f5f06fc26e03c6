"""Finds the items whose vectors have the largest dot products with a query's.

A large catalogue is first scanned in FAISS's 4-bit codes, and the best few thousand items are then scored
exactly. A graph or a clustering would answer faster, but takes much longer to build, and every dump changes
every vector.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.catalogue import Catalogue
from ps_trainer.table.rowmap import Memory

_MOST_EXACT = 50_000  # a catalogue of up to so many items is searched exactly
_CANDIDATES, _CANDIDATES_PER_RESULT = 4000, 8
_TRAINING_ITEMS, _ADDED_AT_ONCE = 16_384, 65_536
_MOST_CODES = 256  # of an item; each stands for one dimension, or for several of a longer vector


class _Array:
    """If its memory is shared, pickling it makes no copy."""

    def __init__(self, memory: Memory, shape: tuple[int, ...], dtype: Any) -> None:
        self._pages, self._shape, self._dtype = (
            memory(math.prod(shape) * np.dtype(dtype).itemsize),
            shape,
            dtype,
        )

    @classmethod
    def of(cls, memory: Memory, values: np.ndarray) -> "_Array":
        array = cls(memory, values.shape, values.dtype)
        array.view()[:] = values
        return array

    def view(self) -> np.ndarray:
        return self._pages.view(self._dtype, math.prod(self._shape)).reshape(self._shape)


class ItemIndex:
    """A catalogue's vectors under one dump. It never changes, and may be pickled for other processes."""

    def __init__(self, model: ServedModel, catalogue: Catalogue, memory: Memory) -> None:
        self.size, self._has_numbers = len(catalogue.ids), catalogue.has_numbers
        _, offsets, texts = catalogue.names.buffers()
        self._name_offsets = _Array.of(memory, np.frombuffer(offsets, np.int64, self.size + 1))
        self._name_bytes = _Array.of(memory, np.frombuffer(texts, np.uint8))
        self._ids = _Array.of(memory, catalogue.ids)
        self._vectors = _stacked(catalogue.vectors(model), self.size, memory)
        self._codes = _quantized(self._vectors.view()) if self.size > _MOST_EXACT else None

    def search(self, query: np.ndarray, k: int, excluded: np.ndarray) -> tuple[list[str | int], np.ndarray]:
        """The best `k` items whose ids are not excluded, and their scores. The best is first."""
        vectors = self._vectors.view()
        if self._codes is None:
            items, scores = np.arange(self.size), vectors @ query
        else:
            count = _CANDIDATES + _CANDIDATES_PER_RESULT * (k + len(excluded))
            items = self._codes.search(query[None], count)[1][0]
            items = items[items >= 0]
            scores = vectors.take(items, axis=0) @ query
        most = min(k + len(excluded), len(items))
        best = np.argpartition(-scores, most - 1)[:most]
        best = best[~np.isin(self._ids.view()[items[best]], excluded)]
        best = best[np.lexsort((items[best], -scores[best]))[:k]]
        return self._names(items[best]), scores[best]

    def _names(self, items: np.ndarray) -> list[str | int]:
        offsets, texts = self._name_offsets.view(), self._name_bytes.view().data
        ends = zip(offsets[items].tolist(), offsets[items + 1].tolist(), strict=True)
        names = (str(texts[start:stop], "utf-8") for start, stop in ends)
        return list(map(int, names) if self._has_numbers else names)


def _stacked(parts: Iterable[np.ndarray], count: int, memory: Memory) -> _Array:
    stacked, start = None, 0
    for part in parts:
        stacked = stacked or _Array(memory, (count, part.shape[1]), np.float32)
        stacked.view()[start : start + len(part)] = part
        start += len(part)
    assert stacked
    return stacked


def _quantized(vectors: np.ndarray) -> Any:
    """A random rotation comes first, so that all codes carry about equally much of a score."""
    import faiss

    count, dim = vectors.shape
    each = math.ceil(dim / _MOST_CODES)
    codes = math.ceil(dim / each)
    index = faiss.index_factory(dim, f"RR{codes * each},PQ{codes}x4fs", faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[np.random.default_rng(0).choice(count, min(count, _TRAINING_ITEMS), replace=False)])
    for start in range(0, count, _ADDED_AT_ONCE):
        index.add(vectors[start : start + _ADDED_AT_ONCE])
    return index
