"""The table that a server trains: each key's weights, optimizer state and counters, in one row."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from ps_trainer.config.embedding import USUAL_BOUNDS, TableSettings
from ps_trainer.kernels import allocating_kernel, kernel
from ps_trainer.table import halves
from ps_trainer.table.bounds.admission import Admission
from ps_trainer.table.index import ABSENT
from ps_trainer.table.intrinsics import AHEAD, as_constant, prefetch
from ps_trainer.table.keys import GOLDEN, Keys, Sums, mix
from ps_trainer.table.optimizers import Optimizer
from ps_trainer.table.rowmap import RowMap, gather
from ps_trainer.table.saving.capture import CapturedRows, CopyOnWrite
from ps_trainer.table.saving.changes import CHANGED, UNSAVED, Changes, Since
from ps_trainer.table.stats import PENDING, count_width, settle
from ps_trainer.table.system.threads import Threads

# With 9 float32 weights and AdaGrad's sum before them, a row without stats fills exactly one cache line.
# Shows are float64 since a float32 stops counting at 16.7 million.
_COUNTERS = [
    ("clicks", np.float32),
    ("table", np.uint16),
    ("day", np.uint16),
    ("id", np.uint64),
    ("shows", np.float64),
]
SCANNED_AT_ONCE = 1 << 14


class TablePart(Protocol):
    """The keys of a table that are in memory, or those that are on disk. Decay and eviction scan both."""

    changes: Changes

    def __len__(self) -> int: ...

    def scan(self, since: Since | None = None, *, changing: bool = False) -> Iterator[tuple[Any, np.ndarray]]:
        """All rows or those that changed, a chunk at a time: their numbers and their records.

        With `changing`, the caller's writes to the records are kept. In memory that needs `since` None.
        """

    def delete(self, rows: np.ndarray) -> object: ...


class Table(RowMap):
    most_keys: int | None = None
    """If it is set, no key is created beyond so many."""

    def __init__(
        self,
        settings: TableSettings,
        salts: np.ndarray,
        admission: Admission | None,
        half_lives: tuple[float, ...],
        threads: Threads,
        counts_items: bool = False,
    ) -> None:
        self.settings, self.half_lives, self.count_width = settings, half_lives, count_width(half_lives)
        self.optimizer = Optimizer(settings)
        self.state_size = len(self.optimizer.fresh_state)
        self.changes = Changes()
        self._salts, self._threads, self._is_half = salts, threads, settings.dtype == "float16"
        self._captures: WeakSet[CopyOnWrite] = WeakSet()
        self._moving = threading.Lock()
        bounds = settings.bounds or USUAL_BOUNDS
        self._first_range = np.clip([-settings.init_range, settings.init_range], *bounds).tolist()
        self._admission = admission if settings.admit_after > 1 else None
        self._no_values = np.concatenate([np.zeros(settings.dim, np.float32), self.optimizer.fresh_state])
        self._no_counts = np.zeros(self.count_width, np.float32)
        values = [("weights", settings.dtype, (settings.dim,)), ("state", np.float32, (self.state_size,))]
        stats = ("stats", np.float32, (self.count_width + PENDING if half_lives else 0,))
        self.counts_items = counts_items
        item_shows = [("item_shows", np.float32)] * counts_items
        # float16 is chosen to save memory, so such a table also has unpadded rows and a fuller index.
        row_type = np.dtype([*values, *_COUNTERS, stats, *item_shows], align=not self._is_half)
        super().__init__(settings.dim, row_type, tight=self._is_half)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.changes.marks.nbytes

    @property
    def parts(self) -> Sequence[TablePart]:
        return [self]

    @property
    def key_count(self) -> int:
        """In memory and on disk."""
        return sum(map(len, self.parts))

    def find(self, keys: Keys) -> np.ndarray:
        rows = np.empty(len(keys.ids), np.int32)
        self._threads.share(len(rows), lambda part: self._find(keys.take(part), rows[part]))
        return rows

    def fetch(self, keys: Keys) -> np.ndarray:
        """Like `find`, for distinct keys that may not be in memory yet."""
        return self.find(keys)

    def gather(self, rows: np.ndarray, with_state: bool = False) -> np.ndarray:
        """A copy of the weights, and perhaps of the state after them. An absent key has a fresh state."""
        values = np.empty((len(rows), self.dim + with_state * self.state_size), np.float32)
        self._threads.share(len(rows), lambda part: self._read(rows[part], values[part]))
        return values

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the stats' counts as they were when the pass began. An absent key has zeros."""
        counts = np.empty((len(rows), self.count_width), np.float32)
        if self.count_width:
            self._threads.share(len(rows), lambda part: self._read_counts(rows[part], counts[part]))
        return counts

    def shows(self, rows: np.ndarray) -> np.ndarray:
        """How often each key was a retrieval model's item. Its shows in a history do not count."""
        counts = self._records["item_shows" if self.counts_items else "shows"]
        return np.where(rows == ABSENT, 0, counts[rows]).astype(np.float32)

    def settle_stats(self, passes: float | None) -> None:
        """Moves the pending sums of the pass that has just ended into the keys' stats."""
        for rows in self.changes.rows(Since.PASS, 1 << 16):
            settle(self._records["stats"], rows, self.half_lives, passes)
            self.changes.marks[rows] = UNSAVED

    def push(
        self,
        keys: Keys,
        rows: np.ndarray,
        sums: Sums,
        rates: np.ndarray,
        day: int | None,
        learning: np.ndarray | None = None,
        factors: np.ndarray | None = None,
    ) -> None:
        """Counts and updates unique keys, and creates those that are admitted.

        `rows` comes from `fetch`, and no row may have moved since. A key without shows is skipped.
        `rates` has each table's learning rate. At 0 only the counters move, and a new key starts at zeros,
        unless its table is `learning` in another phase. With no `day`, the shows have been counted before,
        and only the weights of existing keys move. `factors` scale each key's rate.
        """
        self._apply(self.optimizer.step, keys, rows, sums, rates, day, learning, factors)

    def add(
        self,
        keys: Keys,
        rows: np.ndarray,
        sums: Sums,
        rates: np.ndarray,
        day: int | None,
        learning: np.ndarray | None = None,
    ) -> None:
        """Like `push`, but adds the changes that a worker's local steps made to weights and state."""
        self._apply(self.optimizer.add, keys, rows, sums, rates, day, learning)

    def delete(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.changes.note_deleted(self._stored.take(rows))
        return self._remove(rows)

    def scan(self, since: Since | None = None, *, changing: bool = False) -> Iterator[tuple[Any, np.ndarray]]:
        if since:
            yield from (
                (rows, self._records.take(rows)) for rows in self.changes.rows(since, SCANNED_AT_ONCE)
            )
            return
        for start in range(0, len(self), SCANNED_AT_ONCE):
            records = self.records[start : start + SCANNED_AT_ONCE]
            yield np.arange(start, start + len(records), dtype=np.int32), records

    def capture(self, since: Since, everything: bool) -> list[CapturedRows]:
        """Captures all rows, or the changed ones. Until they are read, only pushes may change the table."""
        marks = self.changes.marks[: len(self)]
        chosen = np.ones(len(self), np.bool_) if everything else marks & since.value != 0
        self._captures.add(capture := CopyOnWrite(self, chosen, self._moving))
        return [capture]

    def scores(self, records: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        return records["shows"] + self.settings.click_weight * records["clicks"].astype(np.float64)

    def _apply(
        self,
        rule: Callable[..., None],
        keys: Keys,
        rows: np.ndarray,
        sums: Sums,
        rates: np.ndarray,
        day: int | None,
        learning: np.ndarray | None,
        factors: np.ndarray | None = None,
    ) -> None:
        by_key = rates.take(keys.tables)
        if factors is not None:
            by_key *= factors
        if day is None:
            rows = np.where(sums.shows > 0, rows, np.int32(ABSENT))
        else:
            rows = self._create_admitted(keys, rows, sums.shows, rates != 0 if learning is None else learning)
        for capture in self._captures:
            capture.preserve(rows)

        def apply(part: slice) -> None:
            records, (values, shows, clicks, pending, item_shows) = self._records, sums.take(part)
            stored = records["shows"], records["clicks"], records["day"], records["stats"][:, -PENDING:]
            if day is None:
                self.changes.marks[rows[part][rows[part] != ABSENT]] = CHANGED
            else:
                _count(*stored, self.changes.marks, rows[part], shows, clicks, pending, day)
                if item_shows is not None:
                    is_kept = rows[part] != ABSENT
                    records["item_shows"][rows[part][is_kept]] += item_shows[is_kept]
            self._change(rule, rows[part], values, by_key[part])

        self._threads.share(len(rows), apply)

    def _create_admitted(
        self, keys: Keys, rows: np.ndarray, shows: np.ndarray, learning: np.ndarray
    ) -> np.ndarray:
        """Creates the absent keys that are admitted. Returns a copy of `rows` with their row numbers."""
        rows = rows.copy()
        absent, wanted = _absent(keys, rows, shows)
        if self._admission and len(absent):
            rows[absent] = self.find(wanted)  # another push may have admitted them since
            absent, wanted = _absent(keys, rows, shows)
            admitted = self._admission.admit(wanted, shows[absent], self.settings.admit_after)
            absent, wanted = absent[admitted], wanted.take(admitted)
        if self.most_keys is not None:
            room = slice(max(self.most_keys - self.key_count, 0))
            absent, wanted = absent[room], wanted.take(room)
        if len(absent):
            first = len(self)
            rows[absent] = self.insert(wanted)
            new = np.arange(first, len(self), dtype=np.int32)
            self._threads.share(len(new), lambda part: self._initialise(new[part], learning))
        return rows

    def _initialise(self, rows: np.ndarray, learning: np.ndarray) -> None:
        """Gives new rows, which must be consecutive, their initial weights and state."""
        if len(rows):
            fresh = self._no_values, self._constant_dim, self._salts, learning, *self._first_range
            self._change(_draw, rows, self._stored, rows[0], *fresh)

    def _change(self, rule: Callable[..., None], rows: np.ndarray, *arguments: Any) -> None:
        """Has `rule(values, rows, ...)` change these rows' weights and state, which it gets as float32."""
        if not self.dim:
            return
        if not self._is_half:
            rule(self._cells, rows, *arguments)
            return
        self._read(rows, values := np.empty((len(rows), len(self._no_values)), np.float32))
        rule(values, np.where(rows == ABSENT, rows, np.arange(len(rows), dtype=np.int32)), *arguments)
        halves.narrow(
            *self._halves(), self._stored.ids, self._records["shows"], rows, self._constant_dim, values
        )

    def _read(self, rows: np.ndarray, values: np.ndarray) -> None:
        if self._is_half:
            halves.widen(*self._halves(), rows, self._no_values, self._constant_dim, values)
        elif self.dim:
            gather(self._cells, rows, self._no_values, as_constant(values.shape[1]), values)

    def _read_counts(self, rows: np.ndarray, counts: np.ndarray) -> None:
        gather(self._records["stats"], rows, self._no_counts, as_constant(self.count_width), counts)

    def _halves(self) -> tuple[np.ndarray, np.ndarray]:
        return self._records["weights"].view(np.uint16), self._records["state"]

    def _remove(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sources, targets = super().delete(rows)
        self.changes.move(rows, sources, targets)
        return sources, targets

    def _grow_rows(self, capacity: int) -> None:
        with self._moving:
            super()._grow_rows(capacity)

    def _view(self, capacity: int) -> None:
        super()._view(capacity)
        self.changes.grow(capacity)


@allocating_kernel
def _absent(keys: Keys, rows: np.ndarray, shows: np.ndarray) -> tuple[np.ndarray, Keys]:
    """The keys that have shows but no row, and their positions."""
    positions, count = np.empty(len(rows), np.intp), np.uint64(0)
    for i in range(len(rows)):
        positions[count] = i  # overwritten unless the key is absent, which avoids a branch
        count += np.uint64((rows[i] == ABSENT) & (shows[i] > 0))
    ids, tables = np.empty(count, np.uint64), np.empty(count, np.uint16)
    for i in range(len(ids)):  # a loop compiles much faster than indexing by an array
        ids[i], tables[i] = keys.ids[positions[i]], keys.tables[positions[i]]
    return positions[:count], Keys(ids, tables)


@kernel
def _draw(
    values: np.ndarray,
    rows: np.ndarray,
    stored: Keys,
    first: int,
    fresh: np.ndarray,
    dim: tuple[int, ...],
    salts: np.ndarray,
    learning: np.ndarray,
    low: float,
    high: float,
) -> None:
    """Sets a fresh state, and uniform weights that depend only on the seed, the table's name and the id."""
    for i in range(len(rows)):
        key, table = values[np.uint64(rows[i])], stored.tables[first + i]
        state = mix(stored.ids[first + i] ^ salts[table])
        start, width = (low, high - low) if learning[table] else (0.0, 0.0)
        for j in range(len(dim)):
            state += GOLDEN
            share = np.int64(mix(state) >> np.uint64(40)) * 2.0**-24
            key[j] = start + share * width
        for j in range(len(dim), len(fresh)):
            key[j] = fresh[j]


@kernel
def _count(
    all_shows: np.ndarray,
    all_clicks: np.ndarray,
    days: np.ndarray,
    all_pending: np.ndarray,
    marks: np.ndarray,
    rows: np.ndarray,
    shows: np.ndarray,
    clicks: np.ndarray,
    pending: np.ndarray | None,
    day: int,
) -> None:
    """Adds to the keys' counters and pending stats. Sets `rows` to `ABSENT` for keys without shows."""
    for i in range(len(rows)):
        soon = max(rows[min(i + AHEAD, len(rows) - 1)], 0)
        prefetch(all_shows, soon)
        prefetch(marks, soon)
        if pending is not None:
            prefetch(all_pending, soon)
        if shows[i] <= 0:
            rows[i] = ABSENT
        if rows[i] != ABSENT:
            row = np.uint64(rows[i])
            all_shows[row] += shows[i]
            all_clicks[row] += clicks[i]
            days[row] = day
            marks[row] = CHANGED
            if pending is not None:
                for j in range(PENDING):
                    all_pending[row, j] += pending[i, j]
