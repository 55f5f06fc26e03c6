"""After a small pass, has a worker give the dense net the steps that the pass lacked."""

import numpy as np

from passes.execution.cluster import Cluster
from passes.execution.dense_placement import joined
from passes.execution.dispatch import Dispatcher
from passes.execution.recent_rows import RecentRows, rehearsal_steps
from passes.inputs.plan import Plan
from ps_trainer.models.optimizer import rate_factor
from ps_trainer.wire.messages import GetDense, Rehearse, Task


class Rehearsal:
    def __init__(self, cluster: Cluster, dispatcher: Dispatcher, offsets: np.ndarray) -> None:
        self._cluster, self._dispatcher, self._offsets = cluster, dispatcher, offsets

    def run(self, plan: Plan, task: Task, recent: RecentRows, pass_rows: int, job_steps: int) -> None:
        """`task` gives the rates and the phase. These steps do not move `train.schedule` on."""
        config, share = plan.config, plan.phases[0].sampled_share
        train, seed = config.train, hash((config.seed, task.pass_.start)) % 2**62
        draws, lr = np.random.default_rng(seed), task.rates.dense * rate_factor(train.schedule, job_steps)
        weights = int(np.diff(self._offsets)[task.rates.trainable].sum()) if lr else 0
        steps = weights and int(
            rehearsal_steps(pass_rows, share, len(recent), weights, train.batch_size) + draws.random()
        )
        if not steps:
            return
        places = recent.draw(draws, steps, train.batch_size, config.ranks_within_groups)
        distinct, batches = np.unique(places, return_inverse=True)
        net = joined(self._cluster.ask_holders(GetDense()))
        rows, batches = recent.take(distinct), batches.reshape(places.shape).astype(np.int32)
        request = Rehearse(net, rows, batches, lr, task.rates.trainable, task.phase, seed, job_steps)
        self._cluster.replace_dense(self._dispatcher.ask_worker(request, task), self._offsets, job_steps)
