"""`sync`: waits for a push from each worker that still has data, and applies them as one update."""

import math
from functools import reduce

import numpy as np

from ps_trainer.table.distinct import add_by_place, distinct
from ps_trainer.table.intrinsics import as_constant
from ps_trainer.table.keys import Keys, Sums
from ps_trainer.wire.messages import Update
from server.policies.base import PendingStep, UpdatePolicy
from server.sparse import Found


class InRounds(UpdatePolicy):
    def accept(self, pending: PendingStep) -> None:
        if pending.step.push is None:
            self.answer(pending, pause=False)
            return
        self.waiting.append(pending)
        if len(self.waiting) < len(self.pushes):
            return
        # A fixed order makes the floating-point sums the same in every run.
        round_, self.waiting = sorted(self.waiting, key=lambda each: each.step.worker), []
        recorded = [
            (self.record(step.worker, step.push), step.push.update) for step, _ in round_ if step.push
        ]
        if parts := [(found, update) for found, update in recorded if update]:
            self.update(*(_join(parts) if len(parts) > 1 else parts[0]))
        pause = self.should_pause()  # decided once, so that all workers stop after the same round
        for each in round_:
            self.answer(each, pause)


def _join(parts: list[tuple[list[Found], Update]]) -> tuple[list[Found], Update]:
    """The update that one worker would have sent, had it trained on all the rows together."""
    updates = [update for _, update in parts]
    rows = sum(update.rows for update in updates)
    groups = [
        _join_group([found[group] for found, _ in parts], [update.sparse[group] for update in updates])
        for group in range(len(updates[0].sparse))
    ]
    shares = [update.rows / rows for update in updates]
    dense = reduce(np.add, (update.dense * share for update, share in zip(updates, shares, strict=True)))
    buffers = reduce(np.add, (update.buffers * share for update, share in zip(updates, shares, strict=True)))
    first = updates[0].buffers
    # A buffer that is the same on all workers keeps its exact value, which a mean would round.
    unchanged = np.logical_and.reduce([update.buffers == first for update in updates])
    used = np.logical_or.reduce([update.used for update in updates])
    rate_shares = np.minimum.reduce([update.rate_shares for update in updates])
    sparse = [each for _, each in groups]
    joined = Update(rows, 1, sparse, rate_shares, dense, used, np.where(unchanged, first, buffers))
    return [found for found, _ in groups], joined


def _join_group(found: list[Found], updates: list[Sums]) -> tuple[Found, Sums]:
    ids, tables, places = distinct(*map(np.concatenate, zip(*(each.keys for each in found), strict=True)))
    rows = np.empty(len(ids), found[0].rows.dtype)
    totals = [
        None if part is None else np.zeros((len(ids), *part.shape[1:]), np.float32) for part in updates[0]
    ]
    for each, update in zip(found, updates, strict=True):
        own, places = places[: len(each.rows)], places[len(each.rows) :]
        rows[own] = each.rows
        for total, part in zip(totals, update, strict=True):
            if total is not None and total.size:
                add_by_place(total, part, own, as_constant(math.prod(total.shape[1:])))
    return Found(Keys(ids, tables), rows), Sums._make(totals)
