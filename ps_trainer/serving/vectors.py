"""One tower's vectors for the rows of files, such as a catalogue, which need only that tower's columns."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ps_trainer.data.features.columns import Columns
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.serving.files import Paths, read_rows
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.results import ResultFile, as_lists
from ps_trainer.spec import DataSpec


def embed_files(model: ServedModel, paths: Paths, tower: str, keep: list[str], result: ResultFile) -> int:
    """Writes the columns `keep`, those of the tower, and `embedding`, and returns the number of rows."""
    towers, data = model.dump.files.towers, model.spec.data
    if not towers:
        raise UserError(f"{model.spec.name} has no towers; embed needs a job that trains two_tower")
    if tower not in towers:
        raise UserError(f'--tower: there is no tower "{tower}"; choose from {", ".join(towers)}')
    own = _only(data, towers[tower], keep)

    def to_arrow(rows: Rows) -> pa.Table:
        assert rows.keep is not None
        names = [f"kept_{name}" if name == "embedding" else name for name in rows.keep.column_names]
        vectors = model.embed(tower, _widened(rows, own, data))
        return rows.keep.rename_columns(names).append_column("embedding", as_lists(vectors))

    nothing = {name: pa.array([], pa.string()) for name in own.keep}
    empty = pa.table(nothing | {"embedding": as_lists(np.empty((0, 1), np.float32))})
    return result.write(map(to_arrow, read_rows(own, paths, keep=True)), empty)


def _only(data: DataSpec, features: list[str], also_kept: list[str]) -> DataSpec:
    """A spec that reads these features and what their crosses are made of, and keeps their columns."""
    names = {*features, *(part for each in data.sparse if each.name in features for part in each.cross)}
    dense = tuple(each for each in data.dense if each.name in features)
    sparse = tuple(each for each in data.sparse if each.name in names)
    data = data.replace(dense=dense, sparse=sparse, keep=())
    columns = Columns(data, labelled=False)
    keep = tuple(dict.fromkeys([*also_kept, *columns.id_names, *columns.names]))
    return data.replace(keep=keep)


def _widened(rows: Rows, own: DataSpec, whole: DataSpec) -> Rows:
    """The rows with all of the job's features. Those that were not read are empty."""
    was_read = np.repeat([each in own.dense for each in whole.dense], [each.size for each in whole.dense])
    dense = np.zeros((len(rows), len(was_read)), np.float32)
    dense[:, was_read.astype(bool)] = rows.dense
    sizes = np.zeros((len(rows), len(whole.sparse)), np.int64)
    sizes[:, [each in own.sparse for each in whole.sparse]] = np.diff(rows.offsets).reshape(len(rows), -1)
    return replace(rows, dense=dense, offsets=np.append(0, sizes.cumsum()), dense_empty=None)
