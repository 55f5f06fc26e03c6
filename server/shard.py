"""One server's part of the model."""

from ps_trainer.config import Config
from ps_trainer.wire.messages import Restore
from ps_trainer.wire.routing import dense_slices
from server.dense import DenseShard
from server.sparse import SparseShard


class Shard:
    def __init__(self, config: Config, server: int, start: Restore) -> None:
        own = dense_slices(int(start.offsets[-1]), config.cluster.servers)[server]
        self.dense = DenseShard(config.train, start.dense, start.offsets, own)
        self.sparse = SparseShard(config, server)
        self.steps = start.steps  # the updates since the job began

    def is_finite(self) -> bool:
        return self.dense.to_slice().is_finite() and self.sparse.tables.finite()
