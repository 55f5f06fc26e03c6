"""`sync`: wait for a push from each worker that still has data, and apply them as one update."""

import numpy as np

from ps_trainer.table.distinct import add_by_place, distinct
from ps_trainer.table.intrinsics import as_constant
from ps_trainer.table.keys import Keys
from ps_trainer.wire.messages import SparseUpdate, Update
from server.shard import Found
from server.sweep import Call, Sweep


class InRounds(Sweep):
    def accept(self, call: Call) -> None:
        if call.step.push is None:
            self.answer(call, pause=False)
            return
        self.waiting.append(call)
        if len(self.waiting) < len(self.pushes):
            return
        # A fixed order makes the floating-point sums the same in every run.
        calls, self.waiting = sorted(self.waiting, key=lambda each: each.step.worker), []
        self._apply_round(calls)
        pause = self.should_pause()  # decided once, so that all workers stop after the same round
        for each in calls:
            self.answer(each, pause)

    def _apply_round(self, calls: list[Call]) -> None:
        settled = [(self.settle(step, step.push), step.push.update) for step, _ in calls if step.push]
        parts = [(found, update) for found, update in settled if update]
        if parts:
            self.shard.apply(self.task, *(_join(parts) if len(parts) > 1 else parts[0]))


def _join(parts: list[tuple[list[Found], Update]]) -> tuple[list[Found], Update]:
    """The update of one process that had trained on all the rows together."""
    updates = [update for _, update in parts]
    rows = sum(update.rows for update in updates)
    groups = [
        _join_group([found[group] for found, _ in parts], [update.sparse[group] for update in updates])
        for group in range(len(updates[0].sparse))
    ]
    dense = _mean([update.dense for update in updates], updates, rows)
    buffers = _mean([update.buffers for update in updates], updates, rows)
    first = updates[0].buffers
    unchanged = np.logical_and.reduce([update.buffers == first for update in updates])  # spared rounding
    used = np.logical_or.reduce([update.used for update in updates])
    joined = Update(rows, 1, [each for _, each in groups], dense, used, np.where(unchanged, first, buffers))
    return [found for found, _ in groups], joined


def _mean(arrays: list[np.ndarray], updates: list[Update], rows: int) -> np.ndarray:
    mean = arrays[0] * (updates[0].rows / rows)
    for array, update in zip(arrays[1:], updates[1:], strict=True):
        mean += array * (update.rows / rows)
    return mean


def _join_group(found: list[Found], updates: list[SparseUpdate]) -> tuple[Found, SparseUpdate]:
    ids, tables, places = distinct(*map(np.concatenate, zip(*(each.keys for each in found), strict=True)))
    rows, dim = np.empty(len(ids), found[0].rows.dtype), updates[0].values.shape[1]
    sums = SparseUpdate(*(np.zeros(shape, np.float32) for shape in ((len(ids), dim), len(ids), len(ids))))
    for each, update in zip(found, updates, strict=True):
        own, places = places[: len(each.rows)], places[len(each.rows) :]
        rows[own] = each.rows
        for total, part, width in zip(sums, update, (dim, 1, 1), strict=True):
            add_by_place(total, part, own, as_constant(width))
    return Found(Keys(ids, tables), rows), sums
