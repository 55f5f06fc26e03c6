"""The items that a query may retrieve, read from the user's files."""

import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ps_trainer.data.features.subsets import Rearrangement
from ps_trainer.data.formats.arrow import as_text
from ps_trainer.data.formats.sizes import is_list
from ps_trainer.errors import UserError
from ps_trainer.models.contract import Schema
from ps_trainer.models.objectives.in_batch import item_feature
from ps_trainer.serving.files import Unlabelled, read_unlabelled
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.retrieval.towers import FeatureReader, tower_reader, towers_of
from ps_trainer.spec import DataSpec, SparseSpec
from ps_trainer.storage import redact

log = logging.getLogger("ps_trainer")

_RULE = "the item tower's first sparse feature identifies an item"


class Catalogue(NamedTuple):
    """It holds nothing of a dump, so it suits every model whose item tower reads `data`."""

    data: DataSpec
    parts: list[Unlabelled]  # with the features of `data` alone
    ids: np.ndarray
    names: pa.LargeStringArray  # the ids as the files write them
    has_numbers: bool  # whether the files store them as integers

    def vectors(self, model: ServedModel) -> Iterator[np.ndarray]:
        """The items' vectors, in parts."""
        _, tower = towers_of(model)
        widened, start = item_reader(model).widened, 0
        for rows, lacking in self.parts:
            vectors = model.embed(tower, widened(rows), lacking)
            for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1))[:1]:
                raise UserError(f'item "{self.names[start + row]}" gets no finite vector; check its numbers')
            start += len(rows)
            yield vectors


def item_reader(model: ServedModel) -> FeatureReader:
    _, tower = towers_of(model)
    return tower_reader(model, tower)


def identifying_feature(model: ServedModel) -> tuple[int, SparseSpec]:
    """The sparse feature whose id tells one item from another, and its index."""
    index = item_feature(Schema.of(model.spec), towers_of(model))
    if index is None or (feature := model.spec.data.sparse[index]).cross or feature.buckets:
        raise UserError(f"model.args.towers: {_RULE}, so it must be a column of ids")
    return index, feature


def read_catalogue(model: ServedModel, path: str | os.PathLike[str]) -> Catalogue:
    """`path` is a file or a folder, with one row for each item and the item tower's columns."""
    (index, feature), data, place = (
        identifying_feature(model),
        item_reader(model).data,
        redact(os.fspath(path)),
    )
    narrowed, column = Rearrangement(data, model.spec.data), feature.column_name
    parts, ids, names, nameless = [], [], [], 0
    for rows, lacking in read_unlabelled(model, data.replace(keep=(column,)), [path], keep=True):
        assert rows.keep is not None
        own, rows.keep = rows.keep[column].combine_chunks(), None
        counts = np.diff(rows.offsets)[index :: rows.features]
        if is_list(own) or counts.max() > 1:
            raise UserError(f'{place}: column "{column}" holds lists; give each row one id, since {_RULE}')
        named = np.flatnonzero((counts == 1) & own.is_valid().to_numpy(zero_copy_only=False))
        nameless += len(rows) - len(named)
        if rows := rows.take(named):
            parts.append(Unlabelled(narrowed(rows), lacking))
            ids.append(rows.ids[rows.first_ids(index)[1]])
            names.append(own.take(named))
    if not parts:
        raise UserError(f'{place} lists no items; give it one row for each, with its "{column}"')
    if nameless:
        log.warning('%s: rows without a value for "%s" are left out: %s', place, column, f"{nameless:,}")
    texts = pa.concat_arrays([as_text(each).cast(pa.large_string()) for each in names])
    has_numbers = all(pa.types.is_integer(each.type) for each in names)
    catalogue = Catalogue(data, parts, np.concatenate(ids), texts, has_numbers)
    order = catalogue.ids.argsort(kind="stable")
    for at in np.flatnonzero(np.diff(catalogue.ids[order]) == 0)[:1]:
        first, second = (texts[row] for row in order[at : at + 2])
        raise UserError(
            f'{place}: two rows have the same {column}, "{first}" and "{second}"; keep one, since {_RULE}'
        )
    return catalogue
