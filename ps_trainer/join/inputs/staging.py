"""Turns an input's files into Parquet that DuckDB can join: each row gets a number, a time and its keys."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ps_trainer.data.cells.block import Fault
from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.features.convert import convert
from ps_trainer.data.files import DataFile
from ps_trainer.data.formats import arrow
from ps_trainer.data.partition.times import NO_TIME
from ps_trainer.data.rows import too_many_bad
from ps_trainer.errors import UserError
from ps_trainer.join.counts import Counts
from ps_trainer.join.database import EVER
from ps_trainer.join.inputs.files import Piece, Wanted, read_file
from ps_trainer.join.inputs.times import to_micros
from ps_trainer.join.settings import JoinConfig, LogSettings, SideTable
from ps_trainer.join.state import State
from ps_trainer.spec import DataSpec, SparseSpec
from ps_trainer.storage import redact

log = logging.getLogger("ps_trainer")

_GROUP_ROWS, _GROUP_BYTES = 122_880, 32 << 20
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Delivery(NamedTuple):
    """A file to read."""

    file: DataFile
    folders: Mapping[str, str | None]  # the columns that its path gives
    times: tuple[int, int] = (0, EVER)  # from when and up to when its partition goes


@dataclass(frozen=True)
class Input:
    """A log or a side table, and the columns that are made of it. Those go by the join's own names."""

    key: str  # its place in the config, such as `labels[0]`
    settings: LogSettings | SideTable
    keys: Mapping[str, Sequence[str]]  # each is one number for the ids of these columns
    optional_keys: Mapping[str, str] = field(default_factory=dict)  # each is of a column that may be absent
    copies: Mapping[str, str] = field(default_factory=dict)  # of columns that may be absent
    prefix: str | None = None  # of the names of the columns that go into the rows, if any do


class Stager:
    def __init__(self, config: JoinConfig, state: State, counts: Counts, source: Input) -> None:
        self._state, self._counts, self._input = state, counts, source
        self._data, self._zone = config.data.to_dataset(source.settings.columns), ZoneInfo(config.timezone)
        self._time = source.settings.time
        self._key_names = list(dict.fromkeys(name for names in source.keys.values() for name in names))
        self._required = list(dict.fromkeys([*filter(None, [self._time]), *self._key_names]))
        optional = [*source.optional_keys.values(), *source.copies.values()]
        self._wanted = Wanted(self._required, optional, source.prefix is not None)
        self._taken = [each.name for each in config.labels] + [each.name for each in config.history]
        self._id_columns: dict[tuple[str, ...], Columns] = {}
        self._first_bad = ""

    def stage(self, deliveries: Iterable[Delivery], new_file: Callable[[], Path]) -> list[Path]:
        """Writes the good rows to new files."""
        counts, self._first_bad = self._counts.of(self._input.key), ""
        paths = write_parquet(self._tables(deliveries), new_file)
        if counts["bad"]:
            problem = f"{self._input.key}: {counts['bad']:,} of {counts['read']:,} rows are bad"
            if too_many_bad(counts["bad"], counts["read"], self._data.max_bad_rows):
                raise UserError(
                    f"{problem}; mend them, or raise data.max_bad_rows. The first: {self._first_bad}"
                )
            log.warning("%s, and are left out. The first: %s", problem, self._first_bad)
        return paths

    def _tables(self, deliveries: Iterable[Delivery]) -> Iterator[pa.Table]:
        for delivery in deliveries:
            try:
                for piece in read_file(
                    self._state.db, delivery.file, self._data, self._wanted, delivery.folders
                ):
                    self._counts.of(self._input.key)["read"] += len(piece.rows) + piece.bad
                    self._note_bad(piece.bad, piece.first_bad)
                    if len(piece.rows) and len(table := self._convert(piece, delivery)):
                        yield table
            except UserError as error:  # The readers name the settings of `train` and `partition`.
                text = str(error).replace("data.columns", f"{self._input.key}.columns")
                raise UserError(text.replace("--time-format", f"{self._input.key}.time_format")) from None

    def _convert(self, piece: Piece, delivery: Delivery) -> pa.Table:
        rows, progress = piece.rows, self._state.progress
        keys = {name: [each] for name, each in self._input.optional_keys.items() if each in rows.column_names}
        times = self._times(piece)
        columns, is_good = self._keys(piece, {**self._input.keys, **keys}, times != NO_TIME)
        start, end = delivery.times
        self._counts.of(self._input.key)["out of order"] += int(
            (is_good & ((times < start) | (times >= end))).sum()
        )
        columns |= {"time": times, "serial": progress.serial + np.arange(len(rows))}
        columns["partition_end"] = np.full(len(rows), end)
        progress.serial += len(rows)
        for name, own in (*self._input.copies.items(), *self._names(rows.column_names, delivery)):
            if own in rows.column_names and not pa.types.is_null(rows[own].type):
                columns[name] = rows[own]
        return pa.table(columns).filter(is_good)

    def _times(self, piece: Piece) -> np.ndarray:
        if not self._time:
            return np.zeros(len(piece.rows), np.int64)
        values, pattern = piece.rows[self._time].combine_chunks(), self._input.settings.time_format
        key, column = self._input.key, f'column "{self._time}"'
        try:
            times = to_micros(values, pattern, self._zone)
        except pa.ArrowException:
            problem = f"{piece.place(0)}: {column} is of type {values.type}"
            raise UserError(f"{problem}; name a column of times in {key}.time") from None
        if len(bad := np.flatnonzero(times == NO_TIME)):
            cause, expected = (
                "is empty or absent",
                pattern or "an epoch time, or a date with its year in full",
            )
            if (value := values[int(bad[0])]).is_valid:
                cause = f"holds {str(value)[:60]!r}, which is not {expected}; see {key}.time_format"
            self._note_bad(len(bad), f"{piece.place(bad[0])}: {column} {cause}")
        return times

    def _keys(
        self, piece: Piece, keys: Mapping[str, Sequence[str]], is_good: np.ndarray
    ) -> tuple[dict[str, Any], np.ndarray]:
        """Values are equal if they have one id, so 7 is "7" and 7.0. An empty cell equals nothing."""
        names = tuple(dict.fromkeys(name for own in keys.values() for name in own))
        if names not in self._id_columns:
            features = tuple(SparseSpec(name=name, type="text") for name in names)
            self._id_columns[names] = Columns(DataSpec(sparse=features, ids_by_value=True), labelled=False)
        columns, first = self._id_columns[names], 0
        ids, has_id = (np.zeros((len(piece.rows), len(names)), kind) for kind in (np.uint64, bool))
        for block in arrow.blocks([piece.rows.select(names)], columns, piece.place(0)):
            values = convert(block, columns)
            is_read = block.rows["fault"] == Fault.NONE
            read = first + np.flatnonzero(is_read)
            has_id[read] = (np.diff(values.offsets) == 1).reshape(-1, len(names))
            ids[read] = np.append(values.ids, np.uint64(0))[values.offsets[:-1]].reshape(-1, len(names))
            if len(bad := np.flatnonzero(~is_read & is_good[first : first + len(is_read)])):
                self._note_bad(len(bad), f"{piece.place(first + bad[0])}: {columns.explain(block, bad[0])}")
                is_good[first + bad] = False
            first += len(is_read)
        fields = {name: [names.index(each) for each in own] for name, own in keys.items()}
        return {
            name: pa.array(_combined(ids[:, at]), mask=~has_id[:, at].all(1)) for name, at in fields.items()
        }, is_good

    def _names(self, present: Sequence[str], delivery: Delivery) -> Iterator[tuple[str, str]]:
        """Pairs the join's name with the file's, for each column that goes into the rows."""
        if not (prefix := self._input.prefix):
            return
        known = self._state.progress.columns
        own = {name: ours for ours, name in known.items() if ours.startswith(prefix)}
        respelt = {loosely(name): ours for name, ours in own.items() if name not in present}
        for name in present:
            if isinstance(self._input.settings, SideTable) and name in self._required:
                continue
            if not (ours := own.get(name) or respelt.pop(loosely(name), None)):
                others = [
                    *self._taken,
                    *(each for ours, each in known.items() if not ours.startswith(prefix)),
                ]
                if loosely(name) in map(loosely, others):
                    raise UserError(
                        f'{redact(delivery.file.path)}: has the column "{name}", which the rows also get '
                        "from a label, a history or another input; rename one of them"
                    )
                known[ours := f"{prefix}{len(known)}"] = name
            yield ours, name

    def _note_bad(self, count: int, first: str) -> None:
        self._counts.of(self._input.key)["bad"] += count
        self._first_bad = self._first_bad or first


def write_parquet(
    tables: Iterable[pa.Table], new_file: Callable[[], Path], compact: bool = False
) -> list[Path]:
    """Writes a file for each run of tables with the same columns. `compact` ones take longer to write."""
    paths = []
    for schema, alike in groupby(tables, lambda table: table.schema):
        paths.append(new_file())
        with pq.ParquetWriter(paths[-1], schema, use_dictionary=compact) as writer:
            for group in _in_groups(alike):
                writer.write_table(group)
    return paths


def _in_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Gathers small tables into ones that are fit to be a row group of Parquet."""
    group, rows, size = list[pa.Table](), 0, 0
    for table in tables:
        group, rows, size = [*group, table], rows + len(table), size + table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.concat_tables(group)
            group, rows, size = [], 0, 0
    if group:
        yield pa.concat_tables(group)


def _combined(ids: np.ndarray) -> np.ndarray:
    """One number for each row of ids. The state keeps these, and DuckDB's hash may change in a release."""
    key = ids[:, 0].copy()
    for column in ids.T[1:]:
        for _ in range(3):
            key = (key ^ key >> np.uint64(31)) * _SPREAD
        key += column
    return key
