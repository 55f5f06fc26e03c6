"""Reads splits into batches."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import xxhash

from ps_trainer.data import batching, classes, formats
from ps_trainer.data.cells.block import CELL, ROW, Block, Fault
from ps_trainer.data.cells.intrinsics import padded
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.labels import LabelReader
from ps_trainer.data.features.misspelt import respelt
from ps_trainer.data.features.transforms import Features
from ps_trainer.data.files import any_local_file
from ps_trainer.data.formats.lines import Parser
from ps_trainer.data.grouping import gathered, regroup_runs, whole_runs
from ps_trainer.data.read_ahead import ReadAhead
from ps_trainer.data.rows import BadRow, Rows, SplitBatch
from ps_trainer.data.shuffling import shuffle
from ps_trainer.data.sources.custom import find_reader, read_with_function
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.data.splits import Split
from ps_trainer.data.waste import Waste
from ps_trainer.errors import Failure, UserError
from ps_trainer.spec import Dataset
from ps_trainer.storage import redact

_MOST_PARSERS = 128
log = logging.getLogger("ps_trainer")


class Reader:
    """Reads files as a `Dataset` says. With `labels_optional`, labels are NaN and weights are not read.

    With `keeps_groups`, the adjacent rows of a group stay in one batch.
    """

    def __init__(
        self,
        data: Dataset,
        *,
        batch_size: int,
        seed: int = 0,
        training: bool = True,
        labels_optional: bool = False,
        keeps_groups: bool = False,
    ) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        self._rate = data.negative_rate if training else 1.0
        self._shuffles = data.shuffle and training
        self._keeps_groups, self._regroup = keeps_groups, regroup_runs if keeps_groups else batching.regroup
        self._classes = ~np.array(data.regressions, bool)
        self._columns = Columns(data, labelled=not labels_optional)
        self._features = Features(self._columns, refuses_versions=training)
        self._labels = LabelReader(self._columns)
        self._no_rows = self._features.read(_empty_block())
        self._has_looked_for_empty_columns = False
        self._paused: batching.OpenSplit | None = None
        self._parsers: dict[tuple[str, int], Parser] = {}  # by a file's path and the hash of its first bytes

    def batches(
        self, split: Split, position: int = 0, *, rewind: int = 0, ahead: ReadAhead | None = None
    ) -> Generator[SplitBatch, None, None]:
        """Yields a split's batches from the one with index `position` on. They are the same on every read.

        A split has at least one batch, and all but the last are full, of rows or of ids. To reach a position,
        the split is parsed from its start. With `rewind`, it stays open after the generator is closed, and
        the next call goes on from any of the last `rewind` batches, or a later one, without parsing twice.
        `ahead` is from `read_ahead` for the same split.
        """
        reading, self._paused = self._paused, None
        if not (reading and position and reading.can_reach(split, position)):
            reading = batching.OpenSplit(split, self._batches_from_start(split, ahead), rewind)
        with suppress(GeneratorExit):
            yield from reading.read_from(position)
        self._paused = reading if rewind else None  # after an error this is not reached, so a retry reopens

    def read_ahead(self, split: Split) -> ReadAhead | None:
        """Lets the caller parse a split bit by bit, where shuffling would otherwise parse it all at once."""
        return ReadAhead(partial(self._pieces, split)) if self._shuffles else None

    def peek(self, split: Split, size: int) -> Generator[Rows, None, None]:
        """Yields the good rows at the start of a split, and says nothing of the others.

        Of a text file that can be cut, no more than `size` bytes are read.
        """
        for block in self._blocks(split, size):
            for _, rows in self._quiet_features.read_in_pieces(block):
                self._labels.finish(rows.labels, has_repeats=True)
                yield rows

    def is_cut_short(self, batch: SplitBatch) -> bool:
        """Whether a batch has so many ids that it ended before it had all its rows."""
        is_heavy = not self._keeps_groups or 2 * len(batch.rows.ids) > batching.most_ids(self._batch_size)
        return is_heavy and not batch.last and len(batch.rows) < self._batch_size

    def close(self) -> None:
        """Closes the split that `rewind` left open, and ends its `data.command`."""
        self._paused = None

    def _pieces(self, split: Split, left_out: batching.LeftOut) -> Iterator[Rows]:
        return (rows for part in split.parts for rows in self._rows_of(part, left_out))

    def _batches_from_start(self, split: Split, ahead: ReadAhead | None) -> Iterator[SplitBatch]:
        ahead = ahead or ReadAhead(partial(self._pieces, split))
        pieces, left_out = ahead.pieces(), ahead.left_out
        if split.share < 1:
            pieces = batching.thin(pieces, split.share, np.random.default_rng([self._seed, split.start]))
        if self._rate < 1 or self._shuffles:
            pieces, (for_sampling, for_shuffling) = batching.seeded(pieces, self._seed, split.start)
            if self._rate < 1:
                pieces = batching.sample(pieces, self._rate, self._classes, for_sampling, left_out)
            if self._shuffles:
                pieces = shuffle(pieces, for_shuffling, self._batch_size, by_run=self._keeps_groups)
        batches = self._regroup(pieces, self._batch_size)
        yield from batching.account(batches, self._no_rows, split.max_batches, left_out)

    def _rows_of(self, part: Split, left_out: batching.LeftOut) -> Iterator[Rows]:
        def read(piece: Split, counted: batching.LeftOut) -> Iterator[Rows]:
            return self._good_rows(self._blocks(piece), redact(piece.path), counted, not piece.is_final)

        if part.lot:
            return gathered(part.lot, read, left_out)
        if not self._keeps_groups:
            return read(part, left_out)
        # A bad row beyond the part's end is counted by the part that it lies in.
        return whole_runs(part, read(part, left_out), lambda piece: read(piece, batching.LeftOut()))

    def batches_of_table(self, table: Any) -> Iterator[SplitBatch]:
        """Reads a table or a list of dicts as it would a file, with labels, and counts the bad rows."""
        from ps_trainer.data.formats import arrow

        if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
            table = respelt(table, self._columns, " of the input")
            names = set().union(*table) or self._columns.names
            table = {name: [row.get(name) for row in table] for name in sorted(names, key=str)}
        left_out = batching.LeftOut()
        blocks = arrow.blocks([table], self._columns, "the input")
        pieces = self._good_rows(blocks, "the input", left_out, has_repeats=False)
        return batching.account(batching.regroup(pieces, self._batch_size), self._no_rows, None, left_out)

    def from_columns(self, columns: Any, most_ids: int | None = None) -> Rows:
        """Reads a dict of columns, an Arrow table or a pandas frame. Threads may call this at once."""
        from ps_trainer.data.formats import arrow

        wanted, features = self.features_only
        parts = []
        for block in arrow.blocks([columns], wanted, "the input"):
            parts.append(features.read(block))
            if most_ids and sum(len(part.ids) for part in parts) > most_ids:
                raise UserError(f"the input makes more than the limit of {most_ids:,} ids; give fewer rows")
            for row in np.flatnonzero(block.rows["fault"])[:1]:
                raise UserError(f"row {block.line_of(row)} of the input: {wanted.explain(block, row)}")
        return Rows.concat(parts or [features.read(_empty_block())])

    @cached_property
    def features_only(self) -> tuple[Columns, Features]:
        columns = Columns(self._data.replace(keep=()), labelled=False)
        return columns, Features(columns)

    @cached_property
    def _quiet_features(self) -> Features:
        return Features(self._columns, warns=False)

    def _good_rows(
        self, blocks: Iterator[Block], place: str, left_out: batching.LeftOut, has_repeats: bool
    ) -> Iterator[Rows]:
        seen: Counter[str] = Counter()
        for block, rows in self._read(blocks, place):
            is_minus_one = (rows.labels == -1) & self._classes
            counts = self._labels.finish(rows.labels, has_repeats=has_repeats)
            seen.update(counts)
            left_out.classes.update(counts)
            for problem in classes.ambiguous_labels(self._data, seen):
                # If this block has no -1, then it has the first 0.
                marks = is_minus_one if is_minus_one.any() else (rows.labels == 0) & self._classes
                row = np.flatnonzero(block.rows["fault"] == Fault.NONE)[marks.any(axis=1).argmax()]
                raise UserError(f"{place} line {block.line_of(row)}: {problem}")
            if len(rows) < len(block.rows):
                bad = np.flatnonzero(block.rows["fault"] > Fault.BLANK)
                left_out.counts["bad"] += len(bad)
                left_out.classes.update(self._labels.count_bad(block))
                for row in bad[: left_out.room]:
                    reason = self._columns.explain(block, row)
                    left_out.samples.append(BadRow(place, block.line_of(row), reason))
                left_out.room = max(left_out.room - len(bad), 0)
            if len(rows) >= 100 and not self._has_looked_for_empty_columns:
                self._warn_of_empty_columns(place, block)
            if len(rows):
                yield rows

    def _read(self, blocks: Iterator[Block], place: str) -> Iterator[tuple[Block, Rows]]:
        waste = Waste(place, self._data.max_bad_rows)
        for whole in blocks:
            for block, rows in self._features.read_in_pieces(whole):
                waste.add(block, len(block.rows) - len(rows), self._columns.explain)
                yield block, rows

    def _blocks(self, split: Split, size: int | None = None) -> Iterator[Block]:
        if self._data.reader:
            from ps_trainer.data.formats import arrow

            tables = read_with_function(split.file, self._data)
            yield from arrow.blocks(tables, self._columns.for_file(split.path), redact(split.path))
            return
        with open_source(split.file, self._data, split.start, split.stop) as source:
            if size and source.stream.seekable():
                source.stop = min(source.stop, source.start + size)
            if not source.is_blank:
                yield from self._parser(source)(source)

    def _parser(self, source: Source) -> Parser:
        """Returns the one parser that all splits of a file share. A file that is rewritten gets a new one."""
        key = source.file.path, xxhash.xxh3_64_intdigest(source.head)
        if not (parser := self._parsers.get(key)):
            if len(self._parsers) >= _MOST_PARSERS:
                self._parsers.clear()
            parser = self._parsers[key] = formats.parser(source, self._columns.for_file(source.file.path))
        return parser

    def _warn_of_empty_columns(self, place: str, block: Block) -> None:
        """In formats where each row names its columns, a misspelt name would look like a rare feature."""
        self._has_looked_for_empty_columns = True
        counts = np.bincount(block.cells["column"], minlength=len(self._columns.names))
        empty = [name for name, count in zip(self._columns.names, counts, strict=True) if not count]
        if empty := [name for name in empty if name not in self._data.keep]:
            log.warning(
                "%s: no value for %s in %d rows; check the spelling, unless that is expected",
                place,
                ", ".join(f'"{name}"' for name in empty[:10]) + (" and more" if len(empty) > 10 else ""),
                len(block.rows),
            )


def warm_up(data: Dataset) -> None:
    """Loads or compiles the kernels, so that forked processes have them. It starts no thread."""
    reader = Reader(data, batch_size=1)
    reader._no_rows.take(np.arange(0))
    if data.reader:
        find_reader(data.reader)
        return
    # Compiling every format would take long, so the first rows of some local file show which is needed.
    with suppress(Failure, OSError):
        if not data.command and (file := any_local_file(data)):
            next(reader._blocks(Split(file.path, 0, file.size, file.size, file.modified)), None)


def _empty_block() -> Block:
    return Block(padded(b""), np.zeros(0, CELL), np.zeros(0, ROW), lambda: 1)
