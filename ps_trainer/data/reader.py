"""Reads splits into batches."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from ps_trainer.config.data import DataSettings
from ps_trainer.data import batching, formats
from ps_trainer.data.cells.block import CELL, ROW, Block, Fault
from ps_trainer.data.cells.intrinsics import padded
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.faults import explain
from ps_trainer.data.features.transforms import Features
from ps_trainer.data.files import any_local_file
from ps_trainer.data.rows import BadRow, Rows, SplitBatch
from ps_trainer.data.sources.custom import find_reader, read_with_function
from ps_trainer.data.sources.source import open_source
from ps_trainer.data.splits import Split, whole
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

SAMPLES_PER_SPLIT = 20
log = logging.getLogger("ps_trainer")


class Reader:
    """With `labels_optional`, labels and sample weights are not read at all, and labels are NaN."""

    def __init__(
        self,
        data: DataSettings,
        *,
        batch_size: int,
        seed: int = 0,
        regression: bool = False,
        training: bool = True,
        labels_optional: bool = False,
    ) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        self._rate = data.negative_rate if training else 1.0
        self._shuffles = data.shuffle and training
        self._columns = Columns(data, labelled=not labels_optional, regression=regression)
        self._features = Features(self._columns)
        self._no_rows = self._features.read(_empty_block())
        self._has_looked_for_empty_columns = False

    def batches(self, split: Split) -> Iterator[SplitBatch]:
        """At least one, and all but the last are full. The same split always gives the same batches."""
        left_out = batching.LeftOut()
        pieces = self._good_rows(split, left_out)
        if self._rate < 1 or self._shuffles:
            pieces, (for_sampling, for_shuffling) = batching.seeded(pieces, self._seed, split.start)
            if self._rate < 1:
                pieces = batching.sample(pieces, self._rate, for_sampling, left_out)
            if self._shuffles:
                pieces = batching.shuffle(pieces, for_shuffling)
        batches = batching.regroup(pieces, self._batch_size)
        yield from batching.account(batches, self._no_rows, split.max_batches, left_out)

    def from_columns(self, columns: Any) -> Rows:
        """The features of a dict of columns, an Arrow table or a pandas frame. Threads may share a reader."""
        from ps_trainer.data.formats import arrow

        wanted, features = self._features_only
        parts = []
        for block in arrow.blocks([columns], wanted, "the input"):
            parts.append(features.read(block))
            for row in np.flatnonzero(block.rows["fault"])[:1]:
                reason = explain(block.text, block.rows[row], wanted)
                raise UserError(f"row {block.line_of(row)} of the input: {reason}")
        return Rows.concat(parts or [features.read(_empty_block())])

    @cached_property
    def _features_only(self) -> tuple[Columns, Features]:
        columns = Columns(self._data.model_copy(update={"keep": ()}), labelled=False)
        return columns, Features(columns)

    def _good_rows(self, split: Split, left_out: batching.LeftOut) -> Iterator[Rows]:
        room = SAMPLES_PER_SPLIT
        for block in self._blocks(split):
            rows = self._features.read(block)
            if len(rows) < len(block.rows):
                bad = np.flatnonzero(block.rows["fault"] > Fault.BLANK)
                left_out.counts["bad"] += len(bad)
                left_out.samples += [self._describe(split, block, row) for row in bad[:room]]
                room = max(room - len(bad), 0)
            if len(rows) >= 100 and not self._has_looked_for_empty_columns:
                self._warn_of_empty_columns(split, block)
            if len(rows):
                yield rows

    def _blocks(self, split: Split) -> Iterator[Block]:
        if self._data.reader:
            from ps_trainer.data.formats import arrow

            yield from arrow.blocks(
                read_with_function(split.file, self._data), self._columns, redact(split.path)
            )
            return
        with open_source(split, self._data) as source:
            if not source.is_blank:
                name = formats.detect(source, self._columns.index, self._data.format)
                yield from formats.FORMATS[name].read(source, self._columns)

    def _describe(self, split: Split, block: Block, row: int) -> BadRow:
        return BadRow(
            redact(split.path), block.line_of(row), explain(block.text, block.rows[row], self._columns)
        )

    def _warn_of_empty_columns(self, split: Split, block: Block) -> None:
        """Where each row names its own columns, a misspelt name looks like a feature that is rare."""
        self._has_looked_for_empty_columns = True
        counts = np.bincount(block.cells["column"], minlength=len(self._columns.names))
        empty = [name for name, count in zip(self._columns.names, counts, strict=True) if not count]
        if empty := [name for name in empty if name not in self._data.keep]:
            log.warning(
                "%s: no value for %s in %d rows; check the spelling, unless that is expected",
                redact(split.path),
                ", ".join(f'"{name}"' for name in empty[:10]) + (" and more" if len(empty) > 10 else ""),
                len(block.rows),
            )


def warm_up(data: DataSettings) -> None:
    """Loads or compiles the kernels, so that forked processes have them. It starts no thread."""
    reader = Reader(data, batch_size=1)
    if data.reader:
        find_reader(data.reader)
        return
    # Compiling every format would take long, so the first rows of some local file show which is needed.
    with suppress(UserError, OSError):
        if not data.command and (file := any_local_file(data)):
            next(reader._blocks(whole(file)), None)


def _empty_block() -> Block:
    return Block(padded(b""), np.zeros(0, CELL), np.zeros(0, ROW), lambda: 1)
