"""Drives one server by hand, with pushes for a single key."""

import numpy as np

from passes.commit.dense_net import DenseNet
from passes.execution.rates import rates_of
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.table.keys import Keys, Sums
from ps_trainer.table.stats import Baseline
from ps_trainer.wire.messages import (
    BatchRange,
    Begin,
    Pull,
    Push,
    Report,
    Restore,
    Step,
    Task,
    Update,
)
from server.policies.base import Observer
from server.service import Server

KEYS = [Keys(np.array([7], np.uint64), np.zeros(1, np.uint16))]


class Driver:
    def __init__(self, workers=(0,), output="unused", **train):
        data = {"path": "%Y%m%d/%H", "label": "y", "sparse": ["a"]}
        config = Config(output=str(output), passes={"days": "20240101+1"}, data=data, train=train)
        net, self.applied = DenseNet(config), []
        self.server = Server(config, 0, Observer(self.applied.append, lambda: False))
        self._dense, self._handlers = net.to_flat({}), self.server.handlers()
        rates = rates_of(config, "", net.state.trainable(()), 1)
        self._task = Task(0, Pass(0, 60, 60), rates, Baseline.empty(config.spec.half_lives), learn=True)
        self.ask(Restore(None, False, self._dense, net.offsets, 0))
        self.ask(Begin(self._task, {}, list(workers), None))

    def ask(self, request):
        return self._handlers[type(request)](request)

    def pull(self, worker, ticket):
        return self.ask(Step(worker, None, Pull(ticket, KEYS)))

    def push(self, worker, ticket, batch, gradient=1.0, pull=None, shows=1):
        """The worker's split has its own number. `pull` is the ticket of a pull that goes along."""
        one, dense = np.ones(1, np.float32), self._dense
        sparse = Sums(np.full((1, 9), gradient, np.float32), shows * one, one)
        update = Update(1, 1, [sparse], one, dense.weights, self._task.rates.trainable, dense.buffers)
        push = Push(ticket, [BatchRange(worker, batch, batch + 1)], update, Report(1, {}, [], None, None))
        return self.ask(Step(worker, push, None if pull is None else Pull(pull, KEYS)))

    @property
    def key(self):
        return self.server._shard.sparse.tables[0].records[0].copy()
