"""One server's share of the embedding tables: what a pull reads, a push changes and a save writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.rows import load_rows, write_checkpoint_rows, write_dump_rows
from ps_trainer.store.snapshot import FileInfo, read_chain
from ps_trainer.table.keys import Keys, Sums
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Tables
from ps_trainer.wire.messages import Save, Task
from server.staleness import key_factors


class Found(NamedTuple):
    """Pulled keys of one group of tables, with row numbers that hold until the pass ends or keys spill."""

    keys: Keys
    rows: np.ndarray
    spills: int = 0  # `Tables.spills` at the pull. If that has changed since, `rows` is stale


class SparseShard:
    def __init__(self, config: Config, server: int) -> None:
        self.tables = Tables.of(
            config, server, config.cluster.servers, threads=torch.get_num_threads(), may_spill=True
        )
        if self.tables.budget:
            self.tables.budget.scratch.check()
        self._dump_settings = config.dump

    def find(self, keys: list[Keys]) -> list[Found]:
        tables = self.tables
        tables.make_room(len(each.ids) for each in keys)
        return [
            Found(each, table.fetch(each), tables.spills) for table, each in zip(tables, keys, strict=True)
        ]

    def read(self, found: list[Found], with_state: bool = False) -> list[np.ndarray]:
        return [table.gather(each.rows, with_state) for table, each in zip(self.tables, found, strict=True)]

    def counts(self, found: list[Found]) -> list[np.ndarray]:
        return [table.counts(each.rows) for table, each in zip(self.tables, found, strict=True)]

    def shows(self, found: list[Found]) -> list[np.ndarray]:
        return [table.shows(each.rows) for table, each in zip(self.tables, found, strict=True)]

    def step(
        self, found: list[Found], gradients: list[Sums], rates: np.ndarray, task: Task, stale: int
    ) -> None:
        for table, each, update in zip(self.tables, self._refreshed(found), gradients, strict=True):
            factors = key_factors(stale, update.shows)
            table.push(each.keys, each.rows, update, rates, _day_to_count(task), task.rates.learning, factors)

    def add(self, found: list[Found], differences: list[Sums], rates: np.ndarray, task: Task) -> None:
        for table, each, update in zip(self.tables, self._refreshed(found), differences, strict=True):
            table.add(each.keys, each.rows, update, rates, _day_to_count(task), task.rates.learning)

    def _refreshed(self, found: list[Found]) -> list[Found]:
        """Makes room for a push, and looks its keys up again if rows have moved since its pull."""
        self.tables.make_room(len(each.rows) for each in found)
        if all(each.spills == self.tables.spills for each in found):
            return found
        return self.find([each.keys for each in found])

    def end_pass(self, pass_: Pass, passes: float | None, day_had_rows: bool = True) -> int:
        """Settles the stats, decays and evicts. Returns the number of evicted keys."""
        self.tables.settle_stats(passes)
        evicted = self.tables.end_day(pass_.day_number, day_had_rows) if pass_.ends_day else 0
        return evicted + self.tables.enforce_cap()

    def load(self, output: Output, checkpoint: Ref, reset: Sequence[str], relabelled: bool) -> int:
        return load_rows(output, read_chain(output, checkpoint), self.tables, reset, relabelled)

    def capture(self, output: Output, request: Save) -> Callable[[], list[FileInfo]]:
        """Returns a function that writes the keys as they are now, from any thread, while pushes go on."""
        if request.kind == "checkpoints":
            captured = self.tables.capture(Since.CHECKPOINT, full=request.full)
            return partial(write_checkpoint_rows, output, request.folder, captured)
        captured = self.tables.capture(Since.DUMP, full=request.full)
        return partial(write_dump_rows, output, request.folder, captured, self._dump_settings)


def _day_to_count(task: Task) -> int | None:
    return task.pass_.day_number if task.counts else None
