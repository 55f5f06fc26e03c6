"""The table that a server trains: each key's weights, optimizer state and counters, in one row."""

import threading
from weakref import WeakSet

import numpy as np

from ps_trainer.config.embedding import TableSettings
from ps_trainer.table.admission import Admission
from ps_trainer.table.capture import Capture
from ps_trainer.table.changes import CHANGED, UNSAVED, Changes, Since
from ps_trainer.table.index import ABSENT
from ps_trainer.table.intrinsics import AHEAD, kernel, prefetch
from ps_trainer.table.keys import GOLDEN, Keys, Sums, mix
from ps_trainer.table.optimizers import Optimizer
from ps_trainer.table.rowmap import RowMap
from ps_trainer.table.stats import PENDING, add_pending, count_width, gather_counts, settle

# With 9 weights and AdaGrad's sum before them, a row without stats fills exactly one cache line.
# Shows are float64 since a float32 stops counting at 16.7 million.
_COLUMNS = [
    ("clicks", np.float32),
    ("table", np.uint16),
    ("day", np.uint16),
    ("id", np.uint64),
    ("shows", np.float64),
]


class Table(RowMap):
    def __init__(
        self,
        settings: TableSettings,
        salts: np.ndarray,
        admission: Admission | None = None,
        half_lives: tuple[float, ...] = (),
    ) -> None:
        self.settings, self.half_lives, self.count_width = settings, half_lives, count_width(half_lives)
        self.optimizer = Optimizer(settings)
        self.state_size = len(self.optimizer.fresh_state)
        self.changes = Changes()
        self._salts = salts
        self._captures: WeakSet[Capture] = WeakSet()
        self._moving = threading.Lock()
        self._first_range = np.clip([-settings.init_range, settings.init_range], *settings.bounds).tolist()
        self._admission = admission if settings.admit_after > 1 else None
        values = ("values", np.float32, (settings.dim + self.state_size,))
        stats = ("stats", np.float32, (self.count_width + PENDING if half_lives else 0,))
        super().__init__(settings.dim, np.dtype([values, *_COLUMNS, stats], align=True))

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.changes.marks.nbytes

    def gather(self, rows: np.ndarray, with_state: bool = False) -> np.ndarray:
        """A copy of the weights, and perhaps of the state after them. An absent key has a fresh state."""
        if not with_state:
            return super().gather(rows)
        values = self._records["values"][rows]
        values[rows == ABSENT] = np.concatenate([self._no_weights, self.optimizer.fresh_state])
        return values

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """A copy of the stats' counts as they were when the pass began. An absent key has zeros."""
        counts = np.empty((len(rows), self.count_width), np.float32)
        gather_counts(self._records["stats"], rows, counts)
        return counts

    def shows(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows == ABSENT, 0, self._records["shows"][rows]).astype(np.float32)

    def settle_stats(self, passes: int) -> None:
        """Lets the rows of the pass that has just ended count."""
        for rows in self.changes.rows(Since.PASS, 1 << 16):
            settle(self._records["stats"], rows, self.half_lives, passes)
            self.changes.marks[rows] = UNSAVED

    def push(self, keys: Keys, rows: np.ndarray, sums: Sums, rates: np.ndarray, day: int) -> None:
        """Counts and updates unique keys, and creates those that are admitted.

        `rows` is what `find` gave at any time since the last deletion. A key without shows is passed over.
        `rates` has each table's learning rate. At 0 only the counters move, and a new key starts at zeros.
        """
        rows = self._create_and_count(keys, rows, sums, rates, day)
        self.optimizer.step(self._cells, rows, sums.values, keys.tables, rates)

    def add(self, keys: Keys, rows: np.ndarray, sums: Sums, rates: np.ndarray, day: int) -> None:
        """Like `push`, but takes what a worker's own steps did to the weights and the state."""
        rows = self._create_and_count(keys, rows, sums, rates, day)
        self.optimizer.add(self._cells, rows, sums.values, keys.tables, rates)

    def delete(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = self._stored.take(rows)
        sources, targets = super().delete(rows)
        self.changes.delete(keys, rows, sources, targets)
        return sources, targets

    def capture(self, since: Since, everything: bool) -> Capture:
        """All rows, or those that changed, as they are now. Until they are read, only pushes may follow."""
        marks = self.changes.marks[: len(self)]
        chosen = np.ones(len(self), np.bool_) if everything else marks & since.value != 0
        self._captures.add(capture := Capture(self, chosen, self._moving))
        return capture

    def columns(self, records: np.ndarray) -> dict[str, np.ndarray]:
        """The records' fields by name, with `values` split into weights and state."""
        weights, state = np.hsplit(records["values"], [self.dim])
        named = {name: records[name] for name, _ in _COLUMNS}
        return named | {"weights": weights, "state": state, "stats": records["stats"]}

    def finite(self, rows: np.ndarray) -> bool:
        return bool(np.isfinite(self._records["values"][rows]).all())

    def scores(self, records: np.ndarray | dict[str, np.ndarray]) -> np.ndarray:
        return records["shows"] + self.settings.click_weight * records["clicks"].astype(np.float64)

    def _create_and_count(
        self, keys: Keys, rows: np.ndarray, sums: Sums, rates: np.ndarray, day: int
    ) -> np.ndarray:
        """Creates and counts keys. Returns their rows, with `ABSENT` for those that get no update."""
        rows, shows, clicks = rows.copy(), sums.shows, sums.clicks
        absent = np.flatnonzero((rows == ABSENT) & (shows > 0))
        if self._admission and len(absent):
            rows[absent] = self.find(keys.take(absent))  # another push may have admitted them since
            absent = absent[rows[absent] == ABSENT]
            admitted = self._admission.admit(keys.take(absent), shows[absent], self.settings.admit_after)
            absent = absent[admitted]
        if len(absent):
            rows[absent] = self._create(keys.take(absent), rates)
        for capture in self._captures:
            capture.preserve(rows)
        records = self._records
        _count(
            records["shows"], records["clicks"], records["day"], self.changes.marks, rows, shows, clicks, day
        )
        if sums.pending is not None:
            add_pending(records["stats"], rows, sums.pending)
        return rows

    def _create(self, keys: Keys, rates: np.ndarray) -> np.ndarray:
        first = len(self)
        rows = self.insert(keys)
        new = self._records[first : len(self)]
        new["shows"] = new["clicks"] = new["stats"] = 0
        new["values"][:, self.dim :] = self.optimizer.fresh_state
        low, high = self._first_range
        _draw_weights(self._cells, self._stored, first, len(self), self.dim, self._salts, rates, low, high)
        return rows

    def _grow_rows(self, capacity: int) -> None:
        with self._moving:
            super()._grow_rows(capacity)

    def _view(self, capacity: int) -> None:
        super()._view(capacity)
        self.changes.grow(capacity)


@kernel
def _draw_weights(
    cells: np.ndarray,
    stored: Keys,
    start: int,
    stop: int,
    dim: int,
    salts: np.ndarray,
    rates: np.ndarray,
    low: float,
    high: float,
) -> None:
    """Uniform weights that depend on nothing but the seed, the table's name and the id."""
    for row in range(start, stop):
        table = stored.tables[row]
        state = mix(stored.ids[row] ^ salts[table])
        for j in range(dim):
            state += GOLDEN
            share = np.int64(mix(state) >> np.uint64(40)) * 2.0**-24
            cells[row, j] = low + share * (high - low) if rates[table] else 0.0


@kernel
def _count(
    all_shows: np.ndarray,
    all_clicks: np.ndarray,
    days: np.ndarray,
    marks: np.ndarray,
    rows: np.ndarray,
    shows: np.ndarray,
    clicks: np.ndarray,
    day: int,
) -> None:
    for i in range(len(rows)):
        soon = max(rows[min(i + AHEAD, len(rows) - 1)], 0)
        prefetch(all_shows, soon)
        prefetch(marks, soon)
        if shows[i] <= 0:
            rows[i] = ABSENT
        if rows[i] != ABSENT:
            row = np.uint64(rows[i])
            all_shows[row] += shows[i]
            all_clicks[row] += clicks[i]
            days[row] = day
            marks[row] = CHANGED
