"""`geo`: sends keys with their optimizer state, and adds up how far the workers have moved them."""

import numpy as np

from ps_trainer.bfloat16 import narrow, widen
from ps_trainer.wire.messages import Update
from server.policies.arrival import OnArrival
from server.sparse import Found


class AddDifferences(OnArrival):
    def read_keys(self, found: list[Found]) -> list[np.ndarray]:
        return [narrow(values) for values in self.shard.sparse.read(found, with_state=True)]

    def change_weights(
        self, found: list[Found], update: Update, lr: float, table_rates: np.ndarray, stale: int
    ) -> None:
        """Each worker has divided its differences by the number of workers, so they cannot overshoot."""
        differences = [group._replace(values=widen(group.values)) for group in update.sparse]
        self.shard.sparse.add(found, differences, table_rates, self.task)
        self.shard.dense.weights += update.dense
