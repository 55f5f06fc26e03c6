"""The bounded memory of recent rows that the dense net rehearses on, and how much it rehearses.

A row is kept with the embeddings and stats that it had before its own pass. Those hold no trace of its
label, so the net learns from them just what it will meet in serving.
"""

import numpy as np

from ps_trainer.models.contract import Schema
from ps_trainer.models.row_inputs import RowPacker
from ps_trainer.spec import ModelSpec

_MOST_ROWS, _MOST_BYTES = 1 << 17, 64 << 20

LARGE_PASS = 500_000  # rows, which give the net enough steps of their own
# How often a row is rehearsed in all, on average. A net with many weights for each remembered row would
# learn the rows by heart, so that follows from the rows per weight.
_TIMES_PER_ROW_AND_WEIGHT, _MOST_TIMES = 1.5, 10
_TINY_PASS_ROWS, _TINY_PASS_FACTOR = 1024, 4  # a tiny pass gets more, since its own steps are mostly noise
_MOST_STEPS = 256
_MOST_EPOCHS = 2  # over the memory, after one pass


def rehearsal_steps(
    pass_rows: int, sampled_share: float, held_rows: int, weights: int, batch_size: int
) -> float:
    """How many batches the net rehearses after a pass, on average. It falls to 0 at `LARGE_PASS`.

    Only the `sampled_share` of the pass's rows is remembered, and only those rows earn steps.
    """
    usual = min(pass_rows * sampled_share, held_rows) * min(
        max(_TIMES_PER_ROW_AND_WEIGHT * held_rows / weights, 1), _MOST_TIMES
    )
    wanted = min(max(usual, min(_TINY_PASS_FACTOR * usual, _TINY_PASS_ROWS)), _MOST_EPOCHS * held_rows)
    most = min(_MOST_ROWS / batch_size, _MOST_STEPS) * max(1 - pass_rows / LARGE_PASS, 0)
    return min(wanted / batch_size, most)


def capacity_of(row_bytes: int) -> int:
    return min(_MOST_ROWS, _MOST_BYTES // row_bytes)


class RowSample:
    """Gathers a pass's packed rows, and keeps those with the lowest lots, in whatever order they come."""

    def __init__(self) -> None:
        self._parts: list[np.ndarray] = []
        self._count = 0

    def add(self, packed: np.ndarray) -> None:
        self._parts.append(packed)
        self._count += len(packed)
        if self._count > 2 * capacity_of(packed.shape[1]):
            self._parts = self.sorted()
            self._count = len(self._parts[0])

    def sorted(self) -> list[np.ndarray]:
        """One array, or none if no row came."""
        if not self._parts:
            return []
        rows = np.concatenate(self._parts)
        order = rows.view(f"V{rows.shape[1]}").ravel().argsort()
        return [rows[order[: capacity_of(rows.shape[1])]]]


class RecentRows:
    """A ring of packed rows. A row's place counts from the oldest, so it is the same after a restore."""

    def __init__(self, spec: ModelSpec) -> None:
        size = RowPacker(Schema.of(spec)).size
        self._ring = np.empty((capacity_of(size), size), np.uint8)  # takes memory only as it fills
        self._held = self._added = 0
        self.unsaved = 0
        """How many of the newest rows no checkpoint holds."""

    def __len__(self) -> int:
        return self._held

    def add(self, packed: np.ndarray) -> None:
        if len(packed := packed[max(len(packed) - len(self._ring), 0) :]):
            self._ring[np.arange(self._added, self._added + len(packed)) % len(self._ring)] = packed
            self._added, self._held = (
                self._added + len(packed),
                min(self._held + len(packed), len(self._ring)),
            )
            self.unsaved = min(self.unsaved + len(packed), self._held)

    def clear(self) -> None:
        self._held = self.unsaved = 0

    def take(self, places: np.ndarray) -> np.ndarray:
        return self._ring[(self._added - self._held + places) % len(self._ring)]

    def newest(self, count: int) -> np.ndarray:
        return self.take(np.arange(self._held - count, self._held))

    def draw(self, draws: np.random.Generator, steps: int, batch_size: int, in_groups: bool) -> np.ndarray:
        """The places of each step's rows. With `in_groups` they are neighbours, as a group's rows are."""
        if not in_groups:
            return draws.integers(self._held, size=(steps, batch_size))
        firsts = draws.integers(self._held, size=(steps, 1))
        return (firsts + np.arange(min(batch_size, self._held))) % self._held
