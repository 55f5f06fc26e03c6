"""Keeps a server's tables within `embedding.memory_mb`, by moving their coldest keys to the disk."""

import logging
import tempfile
from collections.abc import Sequence

import numpy as np

from ps_trainer.config.embedding import EmbeddingSettings
from ps_trainer.table.bounds.eviction import rows_where, warmth
from ps_trainer.table.spill.table import SpillingTable
from ps_trainer.table.system.memory import trim_heap
from ps_trainer.table.system.scratch import Scratch

log = logging.getLogger("ps_trainer")

_LEAST_SHARE = 0.5  # of the keys in memory are spilled at once, since each spill sweeps the index on disk
_SAMPLE = 4096


class Budget:
    def __init__(self, settings: EmbeddingSettings) -> None:
        assert settings.memory_mb
        cap = settings.memory_mb << 20
        # The rest of the cap is left for messages in flight, and for the buffers of saves and spills.
        self.nbytes = max(cap * 7 // 8 - (32 << 20), cap // 2)
        self.buffer_bytes = cap // 16
        self.scratch = Scratch(settings.spill_path or tempfile.gettempdir(), "embedding.spill_path")
        self._has_warned = False

    def make_room(self, tables: Sequence[SpillingTable], needed: int) -> bool:
        """Spills keys if `needed`, the tables' bytes with the coming keys, is too much. Says if it did."""
        if needed <= self.nbytes or not (movable := sum(table.records.nbytes for table in tables)):
            return False
        # Rows keep a quarter of the budget however large the indexes grow, or every step would spill them.
        fixed = sum(table.nbytes for table in tables) - movable
        excess = needed - self.nbytes - max(fixed - self.nbytes * 3 // 4, 0)
        if excess <= 0:
            return False
        self._warn_once(is_outgrown=fixed > self.nbytes * 3 // 4)
        stride = sum(map(len, tables)) // _SAMPLE + 1
        sample = np.sort(np.concatenate([warmth(table, table.records[::stride]) for table in tables]))
        limit = sample[min(int(max(excess / movable, _LEAST_SHARE) * len(sample)), len(sample) - 1)]
        for table in tables:
            if len(rows := rows_where(table, table, lambda owner, records: warmth(owner, records) <= limit)):
                table.spill(rows)
        trim_heap()
        return True

    def _warn_once(self, is_outgrown: bool) -> None:
        if is_outgrown and not self._has_warned:
            self._has_warned = True
            log.warning("embedding.memory_mb is exceeded, as each key on disk takes a byte or two; raise it")
