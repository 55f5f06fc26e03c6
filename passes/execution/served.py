"""Scores rows with the published dump, for when it is older than the job's own weights."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial

from ps_trainer.config import Config
from ps_trainer.data.erased import Erased, without_erased
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows
from ps_trainer.data.splits import Split
from ps_trainer.errors import DamageError, UserError
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.serving.dumps import DumpFollower, memory_at
from ps_trainer.serving.evaluation import add_scores
from ps_trainer.serving.model import RowsToScore, ServedModel
from ps_trainer.serving.needed import is_large
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import read_chain

log = logging.getLogger("ps_trainer")

_BATCH_ROWS = 8192


class ServedDump:
    def __init__(self, config: Config, output: Output) -> None:
        self._config, self._output = config, output
        self._follower: DumpFollower | None = None
        self._unusable: Ref | None = None

    def score(self, dump: Ref, splits: list[Split], erased: Erased) -> Scorecard | None:
        """None if the dump is damaged, or reads a column that the data no longer has."""
        if dump == self._unusable:
            return None
        read, scorecard = partial(self._read, splits, erased), Scorecard(self._config.dataset)
        try:
            model = self._model(dump, read)
            for rows in read(model):
                add_scores(scorecard, model, rows)
            return scorecard
        except (DamageError, UserError) as error:
            self._unusable = dump
            log.warning("the served dump cannot score the data, so the job's own weights stand in: %s", error)
            return None

    def close(self) -> None:
        """Frees the dump's memory."""
        self._follower = None

    def _model(self, dump: Ref, read: RowsToScore) -> ServedModel:
        if self._follower is None:
            embedding, is_too_large = self._config.embedding, is_large(read_chain(self._output, dump))
            # With a dump after each pass, an older one is served only for a while, as under a hold. Otherwise
            # nearly every pass needs it, and a copy that takes up the deltas is cheaper than reading it anew.
            if is_too_large and self._config.passes.dump_every == 1:
                return DumpFollower(self._output, ignores_pin=True, only_for=read).model
            in_files = is_too_large or embedding.memory_mb
            folder = embedding.spill_path or tempfile.gettempdir() if in_files else None
            memory = memory_at(folder, "embedding.spill_path")
            self._follower = DumpFollower(self._output, memory=memory, ignores_pin=True)
        elif self._follower.ref != dump:
            self._follower.refresh()
        return self._follower.model

    def _read(self, splits: list[Split], erased: Erased, model: ServedModel) -> Iterator[Rows]:
        stored = model.spec.data
        own = self._config.dataset.replace(dense=stored.dense, sparse=stored.sparse, keep=())
        own = own.replace(keeps_gaps=stored.keeps_gaps, ids_by_value=stored.ids_by_value)
        reader = Reader(own, batch_size=_BATCH_ROWS, training=False)
        for split in splits:
            for batch in reader.batches(split):
                if rows := without_erased(batch.rows, own, erased):
                    yield rows
