"""Scores rows with the published dump, for when it is older than the job's own weights."""

import logging
import tempfile

from ps_trainer.config import Config
from ps_trainer.data.erased import Erased, without_erased
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import Split
from ps_trainer.errors import DamageError, UserError
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.serving.dumps import DumpFollower, memory_at
from ps_trainer.serving.evaluation import add_scores
from ps_trainer.serving.model import ServedModel
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import read_chain

log = logging.getLogger("ps_trainer")

_MOST_BYTES_IN_MEMORY = 256 << 20  # a larger dump is kept in files, beside this server's own keys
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
        try:
            return self._score(self._model(dump), splits, erased)
        except (DamageError, UserError) as error:
            self._unusable = dump
            log.warning("the served dump cannot score the data, so the job's own weights stand in: %s", error)
            return None

    def close(self) -> None:
        """Frees the dump's memory."""
        self._follower = None

    def _model(self, dump: Ref) -> ServedModel:
        if self._follower is None:
            embedding = self._config.embedding
            size = sum(info.size for manifest in read_chain(self._output, dump) for info in manifest.files)
            is_large = size > _MOST_BYTES_IN_MEMORY or embedding.memory_mb
            folder = embedding.spill_path or tempfile.gettempdir() if is_large else None
            memory = memory_at(folder, "embedding.spill_path")
            self._follower = DumpFollower(self._output, memory=memory, ignores_pin=True)
        elif self._follower.ref != dump:
            self._follower.refresh()
        return self._follower.model

    def _score(self, model: ServedModel, splits: list[Split], erased: Erased) -> Scorecard:
        dataset, stored = self._config.dataset, model.spec.data
        own = dataset.replace(dense=stored.dense, sparse=stored.sparse, keep=())
        own = own.replace(keeps_gaps=stored.keeps_gaps, ids_by_value=stored.ids_by_value)
        reader, scorecard = Reader(own, batch_size=_BATCH_ROWS, training=False), Scorecard(dataset)
        for split in splits:
            for batch in reader.batches(split):
                add_scores(scorecard, model, without_erased(batch.rows, own, erased))
        return scorecard
