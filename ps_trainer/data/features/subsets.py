"""Specs that hold some of a model's features, and the conversion of rows between specs."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ps_trainer.data.rows import Rows
from ps_trainer.spec import DataSpec


def only(data: DataSpec, features: Collection[str]) -> DataSpec:
    """A spec that reads these features, and what their crosses are made of."""
    names = {*features, *(part for each in data.sparse if each.name in features for part in each.cross)}
    dense = tuple(each for each in data.dense if each.name in features)
    return data.replace(dense=dense, sparse=tuple(each for each in data.sparse if each.name in names))


def made_from(data: DataSpec, columns: Collection[str]) -> DataSpec:
    """The features that depend on any of these columns. It describes rows, and cannot read a cross."""
    return data.replace(
        dense=tuple(each for each in data.dense if each.column_name in columns),
        sparse=tuple(each for each in data.sparse if not data.columns_of(each).isdisjoint(columns)),
    )


def without(data: DataSpec, columns: Collection[str]) -> DataSpec:
    """A spec that reads the features which depend on none of these columns."""
    gone = made_from(data, columns)
    dense = tuple(each for each in data.dense if each not in gone.dense)
    return data.replace(dense=dense, sparse=tuple(each for each in data.sparse if each not in gone.sparse))


class Rearrangement:
    """Makes rows of one spec from rows of others, which must be equally many.

    Each feature comes from the last source that defines it in the same way. If none does, it is empty.
    """

    def __init__(self, target: DataSpec, *sources: DataSpec) -> None:
        self._widths = [len(source.sparse) for source in sources]
        sparse = {each: at for at, each in enumerate(each for source in sources for each in source.sparse)}
        dense = {each: at for at, each in enumerate(each for source in sources for each in _numbers(source))}
        # The place -1 is that of an empty column, which is appended to those of the sources.
        self._sparse = np.array([sparse.get(each, -1) for each in target.sparse], np.intp)
        self._dense = np.array([dense.get(each, -1) for each in _numbers(target)], np.intp)

    def __call__(self, *sources: Rows) -> Rows:
        count, joined = len(sources[0]), Rows.concat(list(map(_only_ids, sources)))
        firsts = count * np.cumsum([0, *self._widths])
        cells = [
            first + np.arange(count * width).reshape(count, width)
            for first, width in zip(firsts, self._widths, strict=False)
        ]
        joined.offsets = np.append(joined.offsets, joined.offsets[-1])
        chosen = np.hstack([*cells, np.full((count, 1), firsts[-1])]).take(self._sparse, axis=1)
        places, offsets = joined.places_of(chosen.ravel())
        dense = np.hstack([*(rows.dense for rows in sources), np.zeros((count, 1), np.float32)])
        return replace(
            sources[0],
            dense=dense.take(self._dense, axis=1),
            ids=joined.ids[places],
            offsets=offsets,
            id_weights=None if joined.id_weights is None else joined.id_weights[places],
            dense_empty=None,
        )


def _numbers(data: DataSpec) -> list[tuple[object, int]]:
    return [(each, at) for each in data.dense for at in range(each.size)]


def _only_ids(rows: Rows) -> Rows:
    nothing = np.empty((len(rows), 0), np.float32)
    return Rows(nothing, nothing, rows.ids, rows.offsets, rows.id_weights)
