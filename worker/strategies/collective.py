"""`collective`: keys' gradients go to the servers as under `sync`, and the workers average the dense ones."""

import numpy as np
import torch

from ps_trainer.config import Config
from ps_trainer.models.network import Network
from ps_trainer.table.lookup import Indexed, Lookup
from ps_trainer.wire.messages import Report, Task, Update, Weights
from worker.chunks import Chunk
from worker.replica import Replica, Share
from worker.strategies.gradients import SummedGradients


class AllReducedGradients(SummedGradients):
    def __init__(
        self, config: Config, task: Task, lookup: Lookup, network: Network, replica: Replica
    ) -> None:
        super().__init__(config, task, lookup, network)
        self._replica = replica
        self._share: Share | None = None

    def compute(self, chunk: Chunk, indexed: Indexed, weights: Weights) -> tuple[Update | None, Report]:
        self._agree_on_batch_norm([part.stop - part.start for part in chunk.parts])
        self._share = None
        return super().compute(chunk, indexed, weights)

    def with_dense(
        self, update: Update, gradient: torch.Tensor, used: np.ndarray, weights: Weights
    ) -> Update:
        self._share = Share(update.rows, gradient, used)
        return update

    def after_push(self) -> None:
        """The all-reduce runs while the servers apply the push."""
        self._replica.step(self._share, self.task.rates.dense, has_data=True)

    def after_last_push(self) -> None:
        """A worker that has run out of data stays in the rounds, to keep its copy of the net up to date."""
        while True:
            self._agree_on_batch_norm([])
            if not self._replica.step(None, self.task.rates.dense, has_data=False):
                return

    def _agree_on_batch_norm(self, sizes: list[int]) -> None:
        """SyncBatchNorm waits for every worker in every batch, so it is on only in rounds where all come."""
        if self.config.train.sync_batch_norm:
            is_short = len(sizes) < self.config.train.accumulate or min(sizes) < 2
            short_workers = torch.tensor([float(is_short)])
            self._replica.group.add_up(short_workers)
            self.network.share_batch_norm(not short_workers.item())
