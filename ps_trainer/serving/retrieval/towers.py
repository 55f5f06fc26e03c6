"""One tower's vectors for requests and files, which need only that tower's columns."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.subsets import Rearrangement, only
from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.serving.files import Paths, Unlabelled, read_unlabelled
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.results import ResultFile, as_lists
from ps_trainer.spec import DataSpec


class FeatureReader:
    """Reads some of a model's features, and gives rows in which the others are empty."""

    def __init__(self, whole: DataSpec, features: tuple[str, ...]) -> None:
        self.data = only(whole, features).replace(keep=())
        self.requests, self.widened = RequestReader(self.data), Rearrangement(whole, self.data)

    def rows_of(self, request: Request) -> Unlabelled:
        return Unlabelled(self.widened(self.requests.join([request])), request.lacking)


feature_reader = lru_cache(8)(FeatureReader)  # since most dumps have the features of the one before


def towers_of(model: ServedModel) -> dict[str, list[str]]:
    """The features of the query's tower, and then those of the item's."""
    if not model.dump.files.towers:
        raise UserError(f"{model.spec.name} has no towers; retrieval needs a job that trains two_tower")
    return model.dump.files.towers


def tower_reader(model: ServedModel, tower: str) -> FeatureReader:
    if tower not in (towers := towers_of(model)):
        raise UserError(f'there is no tower "{tower}"; choose from {", ".join(towers)}')
    return feature_reader(model.spec.data, tuple(towers[tower]))


def embed_files(model: ServedModel, paths: Paths, tower: str, keep: list[str], result: ResultFile) -> int:
    """Writes the columns `keep`, those of the tower, and `embedding`, and returns the number of rows."""
    own = tower_reader(model, tower).data
    columns = Columns(own, labelled=False)
    own = own.replace(keep=tuple(dict.fromkeys([*keep, *columns.id_names, *columns.names])), added=())

    def to_arrow(rows: Rows) -> pa.Table:
        assert rows.keep is not None
        names = [f"kept_{name}" if name == "embedding" else name for name in rows.keep.column_names]
        return rows.keep.rename_columns(names).append_column("embedding", as_lists(model.embed(tower, rows)))

    nothing = {name: pa.array([], pa.string()) for name in own.keep}
    empty = pa.table(nothing | {"embedding": as_lists(np.empty((0, 1), np.float32))})
    return result.write((to_arrow(rows) for rows, _ in read_unlabelled(model, own, paths, keep=True)), empty)
