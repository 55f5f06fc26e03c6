"""Calls that handler threads have reordered, or that a new worker sends again."""

import random
from concurrent.futures import Future

import numpy as np
import pytest

from passes.net import Net
from passes.rates import rates_of
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.table.keys import Keys
from ps_trainer.wire.messages import DONE, Begin, Pull, Push, Restore, Span, SparseUpdate, Step, Task, Update
from server.arrival import OnArrival
from server.shard import Shard
from server.sweep import Call

CONFIG = Config(
    output="unused", passes={"days": "20240101+1"}, data={"path": "%Y%m%d/%H", "label": "y", "sparse": ["a"]}
)
PULL = Pull(0, [Keys(np.array([7], np.uint64), np.zeros(1, np.uint16))], False)


def train(order):
    """Pushes the batches of a split of six, in that order. Returns the one key's row."""
    net = Net(CONFIG)
    dense = net.to_slices({})[0]
    shard = Shard(CONFIG, 0, Restore(None, False, dense, net.offsets, 0))
    task = Task(0, Pass(0, 60, 60), rates_of(CONFIG, net.state, 1), learn=True)
    sweep, calls = OnArrival(shard, Begin(task, {}, [0], None), CONFIG.train, None), []
    for ticket in range(len(order)):
        sweep.accept(Call(Step(0, None, PULL._replace(ticket=ticket)), Future()))
    for ticket, batch in enumerate(order):
        one = np.ones(1, np.float32)
        sparse = SparseUpdate(np.full((1, 9), batch + 1, np.float32), one, one)
        update = Update(1, 1, [sparse], dense.weights, task.rates.trainable, dense.buffers)
        push = Push(ticket, [Span(0, batch, DONE if batch == 5 else batch + 1)], update, None)
        calls.append(Call(Step(0, push, None), Future()))
        sweep.accept(calls[-1])
    assert all(call.answer.done() for call in calls)
    assert (sweep.positions, shard.steps) == ({0: DONE}, 6)
    return shard.tables[0].records[0].copy()


@pytest.mark.parametrize("seed", range(8))
def test_pushes_are_applied_once_and_in_the_order_of_their_split(seed):
    rng = random.Random(seed)
    order = [*range(6), *rng.choices(range(6), k=3)]
    rng.shuffle(order)
    shuffled, ordered = train(order), train(range(6))
    assert shuffled["shows"] == 6
    assert np.array_equal(shuffled["values"], ordered["values"])
