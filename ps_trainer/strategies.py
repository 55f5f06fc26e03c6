"""What each value of `train.strategy` is made of. No other module asks which one is on."""

from typing import NamedTuple


class DensePlace(NamedTuple):
    """Where the dense net is stepped, as the two classes that implement it."""

    sync: str  # in each worker
    placement: str  # in the pass loop


_ON_SERVERS = DensePlace("worker.dense_sync:DenseSync", "passes.execution.dense_placement:OnServers")
_ON_WORKERS = DensePlace("worker.replica:Replica", "passes.execution.dense_placement:OnWorkers")


class Strategy(NamedTuple):
    computation: str
    """The worker's half, as `module:Class`. It is named and not imported, so that configs load quickly."""
    policy: str
    """The server's half."""
    fixed_order: bool = False
    """Each split goes to a fixed worker, and not to whichever asks first, so that runs repeat to the bit."""
    survives_worker_loss: bool = False
    """Servers ignore a repeated push, so they may keep their memory when a worker is replaced.
    This needs the policy `OnArrival`, and a computation whose chunks stay within one split."""
    merges_by: str | None = None
    """The config key that says how many batches make a push, if that is not `train.accumulate`."""
    pushes_differences: bool = False
    """Workers run the optimizers themselves, and servers add up how far the weights moved."""
    dense: DensePlace = _ON_SERVERS

    @property
    def all_reduces(self) -> bool:
        """Whether the workers connect to each other. Only checks of the config and of the host ask this."""
        return self.dense == _ON_WORKERS


STRATEGIES = {
    "async": Strategy(
        "worker.strategies.gradients:PipelinedGradients",
        "server.policies.arrival:OnArrival",
        survives_worker_loss=True,
    ),
    "sync": Strategy(
        "worker.strategies.gradients:SummedGradients",
        "server.policies.rounds:InRounds",
        fixed_order=True,
    ),
    "half_async": Strategy(
        "worker.strategies.gradients:MergedGradients",
        "server.policies.bounded:BoundedLead",
        merges_by="train.merge_steps",
    ),
    "geo": Strategy(
        "worker.strategies.geo:LocalTraining",
        "server.policies.differences:AddDifferences",
        merges_by="train.push_num",
        pushes_differences=True,
    ),
    "collective": Strategy(
        "worker.strategies.gradients:SummedGradients",
        "server.policies.rounds:InRounds",
        fixed_order=True,
        dense=_ON_WORKERS,
    ),
}
