"""`Predictor`, the public class that scores rows with a job's published model."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ps_trainer.data.requests import Request
from ps_trainer.errors import UserError
from ps_trainer.serving.dumps import DumpFollower, memory_at
from ps_trainer.serving.files import as_paths, read_unlabelled
from ps_trainer.serving.retrieval.towers import tower_reader
from ps_trainer.serving.stand_ins import lacking_note
from ps_trainer.store.output import Output

log = logging.getLogger("ps_trainer")


class Predictor:
    """Scores rows with a job's latest dump, or with the pinned one. Any number of threads may share one.

    `output` is the job's output folder or URL, and `storage_options` is what fsspec needs to open it.
    With `at="DAY/PASS"` the predictor loads that dump instead, and stays there.
    With `spill_path`, a folder on a local disk, the keys lie in files there and may exceed the memory.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None = None,
        *,
        at: str | None = None,
        spill_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self._follower = DumpFollower(
            Output(output, storage_options), at, memory_at(spill_path, "spill_path")
        )
        self._noted: set[frozenset[str]] = set()

    @property
    def dump(self) -> str:
        """The last pass that the served model has learned, as DAY/PASS."""
        return self._follower.model.name

    def refresh(self) -> bool:
        """Applies new dumps, and says whether there were any.

        A missing or damaged one raises `DamageError`, and the predictor goes on serving what it has.
        """
        return self._follower.refresh()

    def predict(self, rows: Any, context: Mapping[str, Any] | None = None) -> np.ndarray:
        """Scores a list of dicts, a dict of columns, an Arrow table, a pandas frame, or paths of files.

        `context` holds the columns that all rows share, such as the user's, each with one value.
        The scores have the shape [rows], or [rows, labels] if there are several labels. They are float32,
        or float64 where that would lose their order: for towers, ranking losses and a user's own model.
        A row that cannot be read raises `UserError`.
        """
        model = self._follower.model
        if not (paths := as_paths(rows)):
            scores = model.score_requests([self._noting(model.requests.read(rows, context))])
        elif context:
            raise UserError("context: files must hold all their columns; or read them into a table first")
        else:
            nothing = np.empty((0, len(model.spec.data.label_names)), model.score_type)
            batches = read_unlabelled(model, model.spec.data, paths)
            scores = np.concatenate([nothing, *(model.score(*each) for each in batches)])
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def embed(self, rows: Any, tower: str) -> np.ndarray:
        """For a retrieval model: one tower's vectors, as float32 [rows, dim].

        `rows` is anything that `predict` takes, and needs only that tower's columns. The vectors of two
        towers fit together only if they come from the same dump.
        """
        model = self._follower.model
        reader = tower_reader(model, tower)
        if paths := as_paths(rows):
            vectors = [model.embed(tower, *each) for each in read_unlabelled(model, reader.data, paths)]
        else:
            batch = reader.rows_of(self._noting(reader.requests.read(rows)))
            vectors = [model.embed(tower, *batch)] if len(batch.rows) else []
        if not vectors:  # only a row tells how long a vector is
            return model.embed(tower, *reader.rows_of(reader.requests.samples()[0]))[:0]
        return np.concatenate(vectors)

    def _noting(self, request: Request) -> Request:
        if request.lacking and request.lacking not in self._noted:
            self._noted.add(request.lacking)
            log.warning(lacking_note("the input", request.lacking))
        return request
