"""Reads the Parquet files of `init_from`: the ids and vectors that a table starts with."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_trainer.config.data import SparseFeature
from ps_trainer.config.embedding import MOST_DIM
from ps_trainer.data.features.columns import suggest
from ps_trainer.data.files import list_named
from ps_trainer.data.formats import parquet
from ps_trainer.data.reader import Reader
from ps_trainer.data.sources.source import open_source
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset, SparseSpec

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read_dim(feature: SparseFeature, storage_options: dict[str, Any]) -> int:
    """The length of the first vector."""
    for _, vectors in read_vectors(feature, None, storage_options):
        return vectors.shape[1]
    raise UserError(f"data.sparse[{feature.name}].init_from: holds no vectors; name a file that has some")


def read_vectors(
    feature: SparseFeature, dim: int | None, storage_options: dict[str, Any], ids_by_value: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields ids, and their vectors as float32 [ids, dim]. Without a `dim`, only each batch's first."""
    settings = Dataset(sparse=(SparseSpec("id", type=feature.type),), storage_options=storage_options)
    reader = Reader(settings.replace(ids_by_value=ids_by_value), batch_size=1)
    try:
        files = list_named(feature.init_from or "", settings)
        for file in files:
            with open_source(file, settings) as source:
                if source.table_format != "parquet":
                    raise UserError(f"{source.name}: is not Parquet; save it so, as `export` can")
                for before, whole in parquet.batches(source, partial(_choose, source.name)):
                    batch = whole if dim else whole[:1]
                    place = f"{source.name} rows {before + 1:,} to {before + len(batch):,}"
                    yield _ids(batch["id"], reader, place), _vectors(batch["embedding"], dim, place)
    except UserError as error:
        raise UserError(f"data.sparse[{feature.name}].init_from: {error}") from None


def _choose(place: str, present: list[str]) -> list[str]:
    for name in "id", "embedding":
        if name not in present:
            raise UserError(f'{place}: there is no column "{name}"; {suggest(name, present)}')
    return ["id", "embedding"]


def _ids(column: pa.Array, reader: Reader, place: str) -> np.ndarray:
    """Unsigned 64-bit numbers are ids already, as `export` writes them. Others are read as in the data."""
    if column.type == pa.uint64() and not column.null_count:
        return np.array(column)
    try:
        rows = reader.from_columns(pa.table({"id": column}))
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if (np.diff(rows.offsets) != 1).any():
        raise UserError(f'{place}: column "id" must hold one id in each row; remove the rows without')
    return rows.ids


def _vectors(column: pa.Array, dim: int | None, place: str) -> np.ndarray:
    kind = column.type.value_type if isinstance(column.type, _LISTS) else pa.null()
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        raise UserError(f'{place}: column "embedding" holds {column.type}, but must hold lists of numbers')
    sizes = np.unique(pc.list_value_length(column).fill_null(0)).tolist()
    if not 0 < (dim := dim or sizes[0]) <= MOST_DIM:
        raise UserError(f"{place}: a vector has {dim:,} numbers; give each from 1 to {MOST_DIM:,}")
    if sizes != [dim]:
        fix = (
            "remove the feature's `dim`, or make all vectors that long"
            if len(sizes) == 1
            else "make them equally long"
        )
        found = " and ".join(map(str, sizes[:3]))
        raise UserError(f"{place}: the vectors have {found} numbers, but the table's dim is {dim}; {fix}")
    with np.errstate(over="ignore"):
        vectors = column.flatten().to_numpy(zero_copy_only=False).astype(np.float32).reshape(-1, dim)
    if not np.isfinite(vectors).all():
        raise UserError(f"{place}: a vector holds a null, a NaN or an infinity; mend or remove its row")
    return vectors
