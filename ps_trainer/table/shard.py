"""One server's share of all the tables of a job."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ps_trainer.config import Config
from ps_trainer.config.embedding import EmbeddingSettings, TableSettings
from ps_trainer.errors import UserError
from ps_trainer.strategies import STRATEGIES
from ps_trainer.table.bounds import eviction
from ps_trainer.table.bounds.admission import Admission
from ps_trainer.table.keys import Keys, Sums, held_by
from ps_trainer.table.layout import Layout
from ps_trainer.table.pairs import MOST_PAIR_KEYS
from ps_trainer.table.saving.capture import CapturedRows
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.spill.budget import Budget
from ps_trainer.table.spill.table import SpillingTable
from ps_trainer.table.stats import PENDING
from ps_trainer.table.system.threads import Threads
from ps_trainer.table.table import Table


class Captured(NamedTuple):
    """A server's share of a checkpoint or a dump, as it was at one moment."""

    tables: "Tables"
    nbytes: int  # the memory that the tables used at that moment
    rows: list[list[CapturedRows]]  # by group
    deleted: list[list[Keys]]  # by group
    admission: list[tuple[np.ndarray, np.ndarray]]  # see `Admission.blocks`


class Tables:
    """One `Table` for each group of the layout."""

    def __init__(
        self,
        tables: Mapping[str, TableSettings],
        embedding: EmbeddingSettings,
        half_lives: tuple[float, ...],
        shard: int = 0,
        servers: int = 1,
        *,
        seed: int = 0,
        published_from: float = 0.0,
        threads: int = 1,
        may_spill: bool = False,
        counts_items: bool = False,
    ) -> None:
        """Without `may_spill`, all keys stay in memory whatever `embedding.memory_mb` says.

        `published_from` is `dump.min_score`: a key whose score decays below it is deleted from the dumps.
        """
        self.layout = Layout(tables)
        self.shard, self.servers = shard, servers
        self.admission = None
        if any(group.settings.admit_after > 1 for group in self.layout.groups):
            # The salts ignore the job's seed, so that stored counts stay valid if the seed changes.
            self.admission = Admission(embedding.admission_mb, self.layout.salts(0), shard, servers)
        self.half_lives = half_lives
        shared = self.layout.salts(seed), self.admission, self.half_lives, Threads(threads), counts_items
        self.budget = budget = Budget(embedding) if may_spill and embedding.memory_mb else None
        self._spilling = [
            SpillingTable(budget.scratch, budget.buffer_bytes, group.settings, *shared)
            for group in self.layout.groups
            if budget
        ]
        self._tables: Sequence[Table] = self._spilling or [
            Table(group.settings, *shared) for group in self.layout.groups
        ]
        self._of_features = [table for table in self if table.dim]
        self._of_pairs = next((table for table in self if not table.dim), None)
        if self._of_pairs is not None:
            self._of_pairs.most_keys = len(range(shard, MOST_PAIR_KEYS, servers))
        self.spills = 0
        """How often keys have moved to the disk. Within a pass, row numbers are valid until this changes."""
        cap = embedding.max_keys
        self._cap = None if cap is None else len(range(shard, cap, servers))
        self._published_from = published_from

    @classmethod
    def of(cls, config: Config, *share: int, **options: Any) -> "Tables":
        """A job's tables. `share` is the server's number and the number of servers."""
        seed, least = config.seed, config.dump.min_score
        options["counts_items"] = config.spec.counts_items
        settings = config.tables, config.embedding, config.spec.half_lives
        return cls(*settings, *share, seed=seed, published_from=least, **options)

    def __getitem__(self, group: int) -> Table:
        return self._tables[group]

    def __iter__(self) -> Iterator[Table]:
        return iter(self._tables)

    def __len__(self) -> int:
        """The number of keys. Here and in the counts of evicted keys, those of pairs are left out."""
        return sum(table.key_count for table in self._of_features)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self) + (self.admission.nbytes if self.admission else 0)

    def make_room(self, counts: Iterable[int]) -> None:
        """Spills keys if needed. Call it before fetching or creating keys, with their count by group."""
        if self.budget:
            coming = sum(count * table.row_type.itemsize for count, table in zip(counts, self, strict=True))
            self.spills += self.budget.make_room(self._spilling, self.nbytes + coming)

    def finite(self, since: Since | None = Since.CHECKPOINT) -> bool:
        """Whether the changed keys have finite weights and state. With `since` None, checks all keys."""
        chunks = (records for table in self for part in table.parts for _, records in part.scan(since))
        return all(np.isfinite(records[name]).all() for records in chunks for name in ("weights", "state"))

    def capture(self, since: Since, *, full: bool) -> Captured:
        """Captures all keys if `full`, and otherwise the changes since the last checkpoint or dump."""
        rows = [table.capture(since, full) for table in self]
        deleted = [[keys for part in table.parts for keys in part.changes.forget(since)] for table in self]
        blocks = []
        if self.admission and since == Since.CHECKPOINT:
            blocks = list(self.admission.blocks(full=full))
            self.admission.forget_changes()
        return Captured(self, self.nbytes, rows, [[] if full else each for each in deleted], blocks)

    def settle_stats(self, passes: float | None) -> None:
        for table in self if self.half_lives else ():
            table.settle_stats(passes)

    def end_day(self, day: int, had_rows: bool = True) -> int:
        """Ages all counts, and returns how many keys were evicted.

        A day without rows ages nothing, or a gap in the data would wear every key down below `min_score`.
        """
        if self.admission and had_rows:
            self.admission.age()
        for table in self if had_rows else ():
            eviction.decay(table, self._published_from)
        if self._of_pairs is not None:
            eviction.expire(self._of_pairs, day)
        return sum(eviction.expire(table, day) for table in self._of_features)

    def enforce_cap(self) -> int:
        """Evicts what exceeds this server's share of `max_keys`, and returns how many keys that was."""
        if self._of_pairs is not None:
            eviction.leave_room(self._of_pairs)
        if self._cap is None or len(self) <= self._cap:
            return 0
        return eviction.evict_coldest(self._of_features, len(self) - self._cap)


def warm_up(config: Config) -> None:
    """Compiles or loads the kernels that this job's servers need, so that forked processes share them."""
    tables = Tables.of(config)
    rates = np.ones(len(tables.layout.names), np.float32)
    for group, table in zip(tables.layout.groups, tables, strict=True):
        keys = Keys(np.zeros(1, np.uint64), np.array(group.tables[:1], np.uint16))
        shows = np.array([group.settings.admit_after], np.float32)
        table.reserve(1024)
        rows = table.find(keys)
        pending = np.ones((1, PENDING), np.float32) if tables.half_lives else None
        table.push(keys, rows, Sums(table.gather(rows), shows, shows, pending), rates, 0)
        table.counts(rows)
        list(table.capture(Since.DUMP, True)[0].chunks(1))
        tables.settle_stats(1)
        if STRATEGIES[config.train.strategy].pushes_differences:
            table.add(keys, rows, Sums(table.gather(rows, with_state=True), shows, shows), rates, 0)
        if (
            group.settings.expire_days
            or group.settings.min_score
            or config.embedding.max_keys
            or not table.dim
        ):
            table.delete(table.find(keys))
        if config.cluster.servers > 1:
            held_by(keys.ids, 0, 1)
    with suppress(UserError):  # a host without a server needs no folder, and a server reports this itself
        for table in Tables.of(config, may_spill=True):
            if isinstance(table, SpillingTable):
                table.spill(table.insert(keys := Keys(np.zeros(1, np.uint64), np.zeros(1, np.uint16))))
                table.fetch(keys)
