"""Keeps each owner's latest events, and lists those that came before an impression.

A history's table in the state has an entry for each event: `serial`, `time`, `key`, `owner` and `value`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ps_trainer.data.features.columns import loosely
from ps_trainer.data.formats.sizes import running_total
from ps_trainer.errors import UserError
from ps_trainer.join.database import EVER, coalesce
from ps_trainer.join.labels import Labeller
from ps_trainer.join.settings import IMPRESSIONS, JoinConfig, window_micros
from ps_trainer.join.state import State

_COLUMNS = ("serial", "key", "owner", "value")
_NEWEST_FIRST = "PARTITION BY key ORDER BY time DESC, serial DESC"


class Recall(NamedTuple):
    """The entries that some impressions may list, in the order of their owners and times."""

    ranges: (
        str  # a table with `serial`, and the `start` and `stop` of the entries from before that impression
    )
    values: pa.Array
    times: np.ndarray
    length: int
    window: int

    def lists(self, starts: pa.Array, stops: pa.Array, times: pa.Array) -> pa.Array:
        """Arrow builds the lists, since DuckDB would hold them all in memory."""
        start, stop = (each.fill_null(0).to_numpy()[:, None] for each in (starts, stops))
        places = stop - np.arange(self.length, 0, -1)
        is_listed = places >= start
        if self.window < EVER and len(self.times):
            is_listed &= self.times[np.maximum(places, 0)] >= times.to_numpy()[:, None] - self.window
        offsets = running_total(is_listed.sum(1)).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, self.values.take(places[is_listed]))


class History:
    def __init__(self, config: JoinConfig, state: State, labeller: Labeller, number: int) -> None:
        self.settings, self._number, self._table = config.history[number], number, f"history[{number}]"
        self.label = config.label_number(self.settings.of)
        self._state, self._db, self._labeller = state, state.db, labeller
        self._window = window_micros(self.settings.window) if self.settings.window else EVER

    def add(self, matched: str) -> None:
        """Adds the events that `Labeller.settle` has found due."""
        if entries := self._entries(f"(FROM {matched} WHERE is_due)"):
            self._state.append(self._table, entries)

    def recall(self, shown: str, impressions: str, first: int, end: int) -> Recall:
        """Finds the entries for some impressions of `shown`, whose times lie from `first` up to `end`."""
        db, key = self._db, f"owner_key_{self._number}"
        stored = self._state.view(self._table, _COLUMNS, first - self._window, end - 1)
        entries = db.table(f"""
            SELECT key, time, value, row_number() OVER (ORDER BY key, time, serial) AS place
            FROM {stored}
            WHERE key IN (SELECT {key} FROM {impressions})""")
        # An event at the very time of an impression may be that impression's own label, so it is left out.
        ranges = db.table(f"""
            SELECT serial, start, stop FROM {impressions} shown ASOF JOIN (
                SELECT key, time, max(place) AS stop, min(min(place)) OVER (PARTITION BY key) - 1 AS start
                FROM {entries} GROUP BY key, time
            ) entry ON shown.{key} = entry.key AND shown.time > entry.time""")
        query = f"SELECT value, time FROM {entries} ORDER BY place"
        if "value" not in db.types(stored) and (own := f"value_{self._number}") in db.types(shown):
            # All lists are empty, and get the type that later ones will have.
            query = f"SELECT {own} AS value, time FROM {shown} LIMIT 0"
        ordered = db.batches(query).read_all()
        values, times = ordered["value"].combine_chunks(), ordered["time"].to_numpy()
        return Recall(ranges, values, times, self.settings.length, self._window)

    def latest(self, settled: int, now: int) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """Each owner's list, with the events from the time `settled` on, which no step has added yet."""
        db, first = self._db, now - self._window
        files = self._state.files(self._table)
        if newer := self._entries(
            self._labeller.match(self.label, self._labeller.events(self.label, settled))
        ):
            db.write(path := db.scratch_file(), newer)
            files.append(path)
        batches = db.batches(
            f"""SELECT owner, value, row_number() OVER ({_NEWEST_FIRST}) AS age
            FROM {db.view(files, _COLUMNS, first)} QUALIFY age <= $length ORDER BY key, age DESC""",
            length=self.settings.length,
        )
        owner, value, _ = batches.schema.types
        schema = pa.schema({self.settings.by: owner, self.settings.name: pa.list_(value)})

        def lists() -> Iterator[pa.Table]:
            rest = batches.schema.empty_table()  # the entries of an owner whose newest is in the next batch
            for batch in batches:
                rows = pa.concat_tables([rest, pa.table(batch)])
                edges = np.append(0, np.flatnonzero(rows["age"].to_numpy() == 1) + 1)
                values = pa.ListArray.from_arrays(edges.astype(np.int32), rows["value"].combine_chunks())
                yield pa.table([rows["owner"].take(edges[1:] - 1), values], schema=schema)
                rest = rows[edges[-1] :]

        return schema, lists()

    def shrink(self, horizon: int) -> None:
        """No impression from before `horizon` is to come, so an owner needs only one list from then."""

        def keep(entries: str) -> str:
            return f"""
                FROM {entries} WHERE time >= $horizon UNION ALL
                (FROM {entries} WHERE time < $horizon
                QUALIFY row_number() OVER ({_NEWEST_FIRST}) <= $length)"""

        values = {"horizon": horizon, "length": self.settings.length}
        self._state.shrink(self._table, horizon - self._window, EVER, keep, **values)

    def _entries(self, matched: str) -> str | None:
        """The query of some events' entries. What an event lacks comes from the impression that it labels."""
        db, number = self._db, self._number
        first, last, first_shown, last_shown = db.one(
            f"SELECT min(time), max(time), min(shown), max(shown) FROM {matched}"
        )
        if first is None:
            return None
        events = self._labeller.events(self.label, first, last)
        shown = self._state.view(IMPRESSIONS, ["serial"], first_shown or 0, last_shown or 0)
        cells = []
        for name, column in ("key", "owner_key"), ("owner", "owner"), ("value", "value"):
            sides = {"event": db.types(events), "impression": db.types(shown)}
            own = f"{column}_{number}"
            if not (
                present := {f"{side}.{own}": types[own] for side, types in sides.items() if own in types}
            ):
                if first_shown is not None:
                    self._require_value()
                return None
            cells.append(f"{coalesce(present)} AS {name}")
        return f"""
            FROM (
                SELECT event.serial, event.time, {", ".join(cells)} FROM {matched} pair
                JOIN {events} event USING (serial)
                LEFT JOIN {shown} impression ON impression.serial = pair.impression
            ) WHERE key IS NOT NULL AND value IS NOT NULL"""

    def _require_value(self) -> None:
        progress, settings = self._state.progress, self.settings
        if not progress.tables.get(self._table) and loosely(settings.value) not in map(
            loosely, progress.columns.values()
        ):
            raise UserError(
                f'{self._table}.value: neither the events of "{settings.of}" nor the impressions '
                f'have the column "{settings.value}"'
            )
