"""Every message between the roles. The comment after a request names the type of its answer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ps_trainer.clock import Pass
from ps_trainer.data.erased import Erased
from ps_trainer.data.rows import BadRow, Breakdown
from ps_trainer.data.splits import Split
from ps_trainer.metrics.tally import Counts
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import FileInfo
from ps_trainer.table.keys import Keys, Sums
from ps_trainer.table.stats import Baseline

# A split's position is the index of its first batch that is not applied yet, or DONE after its last.
DONE = 1 << 62
Positions = dict[int, int]  # by the split's number


class Rates(NamedTuple):
    """Learning rates, before `train.schedule` scales them."""

    dense: float
    tables: np.ndarray  # float32 by table number; 0 freezes a table
    trainable: np.ndarray  # bool by dense parameter
    learning: np.ndarray  # bool by table: whether any phase trains it. If none does, new keys start at zeros


class Task(NamedTuple):
    """One run of the workers through a list of splits, to train on them or to score them."""

    number: int
    pass_: Pass
    rates: Rates
    baseline: Baseline
    phase: str = ""
    counts: bool = True  # if not, an earlier phase has counted these rows, and has created their keys
    learn: bool = False  # if not, the rows are only scored
    scores: bool = True  # whether reports carry the scores
    predictions: bool = False  # whether reports also carry the columns of `data.keep`
    probe: bool = False  # whether reports carry a Probe
    rows_done: int = 0  # the rows that earlier tasks of the same pass have trained on
    batches_per_split: int | None = None  # None for all of them
    may_pause: bool = False  # for a provisional checkpoint, or because a signal stops the job
    weight: float = 1.0  # the factor on all its gradients
    ids_by_value: bool = True  # the model's rule for ids, which the config does not know
    remembered_share: float = 0.0  # of the scored rows, whose inputs the reports carry for rehearsal
    erased: Erased | None = None  # the ids whose rows are left out

    @property
    def uses_average(self) -> bool:
        """A probe looks at the trained net, whose collapse the average would hide for some passes."""
        return not (self.learn or self.probe)

    @property
    def changing(self) -> np.ndarray:
        """By dense parameter: whether the task may change it. Only a worker's first pull gets the others."""
        return self.rates.trainable & self.learn


# From a worker to a server


class BatchRange(NamedTuple):
    """The batches of a split from position `first` up to position `stop`."""

    split: int
    first: int
    stop: int


class Pull(NamedTuple):
    ticket: int  # identifies the pull, so that the push for these keys needs no ids
    keys: list[Keys]  # by group of tables
    with_shows: bool = False
    whole_net: bool = True  # if not, only the dense parameters that are `Task.changing`


class Update(NamedTuple):
    rows: int
    steps: int
    sparse: list[Sums]  # by group of tables, for each key that was pulled
    rate_shares: np.ndarray  # float32 by table: the factor on its learning rate, from `RateShares`
    # The remaining fields are empty if the workers hold the dense net. `dense` covers `Task.changing`.
    dense: np.ndarray = np.empty(0, np.float32)  # the mean gradient, or under geo how far the weights moved
    used: np.ndarray = np.empty(0, bool)  # by dense parameter: whether it has a gradient
    buffers: np.ndarray = np.empty(0)
    running_stats: Sequence[tuple[int, int, float]] = ()  # see `DenseState.running_stats`


class Scored(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    weights: np.ndarray | None
    keep: bytes | None  # an Arrow stream
    breakdown: Breakdown | None = None


class Probe(NamedTuple):
    """The range of the scores of some different rows. The guard uses it to detect a broken model."""

    rows: int
    finite_ranges: dict[str, tuple[float, float] | None]  # by label; None if no score is finite


class Report(NamedTuple):
    """What became of a push's rows. It travels with the push, so it is counted if the push is applied."""

    rows: int
    left_out: dict[str, int]
    bad_samples: list[BadRow]
    counts: Counts | None  # the tally of the scores, if the task asks for scores
    scored: Scored | None  # the rows themselves, only for predictions, groups or slices
    probe: Probe | None = None
    features: np.ndarray | None = None  # what a FeatureCounter counted, if the task's reports carry scores
    label_sums: np.ndarray | None = None  # the rows' contribution to the baseline, if they were trained on
    hits: np.ndarray | None = None  # the counts behind a retrieval model's recall
    classes: dict[str, int] | None = None  # the good and the bad rows of each label's classes
    inputs: np.ndarray | None = None  # of the rows to remember, from a `RowPacker`


class Push(NamedTuple):
    ticket: int
    batches: list[BatchRange]
    update: Update | None  # None when no row was trained on; the push still moves the positions
    report: Report | None  # only server 0 gets it


class Step(NamedTuple):  # -> Weights, or None if there is no pull
    worker: int
    push: Push | None
    pull: Pull | None


class Weights(NamedTuple):
    sparse: list[np.ndarray]  # by group of tables
    counts: list[np.ndarray]  # by group of tables: the keys' stats as they were when the pass began
    dense: np.ndarray
    buffers: np.ndarray
    steps: int
    workers: int  # the number of workers that still have data
    pause: bool  # the worker is to push for what it has pulled, and then pull no more
    absent: list[np.ndarray]  # by group of tables: bool, for each key whether the table lacks it
    shows: list[np.ndarray]  # by group of tables; none unless the pull asks for them


# Between the pass loop and the workers


class Assignment(NamedTuple):
    number: int
    split: Split
    position: int
    # After a worker's death, each server's position in this split. A chunk ends at each of them, so that
    # a server has applied either all of a push or none of it.
    cuts: tuple[int, ...] = ()


class Work(NamedTuple):  # -> WorkDone, once all of the worker's pushes are applied
    task: Task
    assignments: list[Assignment]
    ask_for_more: bool  # whether to send NextSplit after these assignments


class NextSplit(NamedTuple):  # -> Assignment, or None if there are no more
    task: int


class WorkDone(NamedTuple):
    seconds: float
    bytes_sent: int  # in both directions
    why_no_replay: str | None = None  # why the recording of a model that is declared replayable has failed


# Between the pass loop and the servers


class DenseSlice(NamedTuple):
    """One server's part of the dense net. Only server 0 has buffers."""

    weights: np.ndarray
    buffers: np.ndarray
    state: np.ndarray  # the optimizer's state, [slots, weights]
    steps: np.ndarray  # the optimizer's step count for each parameter
    average: np.ndarray  # the moving average of the weights, which is what scores rows and is served

    def is_finite(self) -> bool:
        # A buffer may hold infinities on purpose, as an attention mask does.
        finite = all(np.isfinite(each).all() for each in (self.weights, self.state, self.average))
        return bool(finite and not np.isnan(self.buffers).any())


class Replicate(NamedTuple):  # -> None
    """Gives a worker its replica of the dense net. From then on it answers GetDense and IsFinite."""

    dense: DenseSlice | None  # all of the net, for the first worker
    steps: int
    workers: int
    host: str  # of the workers' rendezvous
    port: int


class Rehearse(NamedTuple):  # -> DenseSlice
    """Has one worker train the whole dense net on recent rows, and send it back."""

    net: DenseSlice
    rows: np.ndarray  # from a `RowPacker`
    batches: np.ndarray  # [steps, rows of a batch]: places in `rows`
    lr: float
    trainable: np.ndarray  # bool by parameter
    phase: str
    seed: int
    steps: int  # of the job so far


class ReplaceDense(NamedTuple):  # -> None
    dense: DenseSlice


class Restore(NamedTuple):  # -> the number of keys
    checkpoint: Ref | None
    warm: bool  # whether the checkpoint is in the output of `warm_start`
    dense: DenseSlice
    offsets: np.ndarray  # where each parameter starts in the whole net's weights
    steps: int
    pretrained: Sequence[str] = ()  # the features whose tables are to start from their `init_from`
    reset: Sequence[str] = ()  # the tables whose stored keys are not loaded
    relabelled: bool = (
        False  # whether the stored stats and clicks are about another label, and are not loaded
    )
    ids_by_value: bool = True  # the rule for the ids of `init_from`


class Unload(NamedTuple):  # -> None
    """Has a server free its shard. Only a Restore may follow."""


class Begin(NamedTuple):  # -> None
    """Starts a task. After a pause or a worker's death it is sent again, and no position moves back."""

    task: Task
    positions: Positions
    workers: list[int]
    pause_after_steps: int | None


class Applied(NamedTuple):
    """Server 0 tells the pass loop, which runs in the same process, of each push that it has applied."""

    task: int
    worker: int
    batches: list[BatchRange]
    report: Report
    staleness: int  # the steps that were applied between the pull and this push


class GetProgress(NamedTuple):  # -> ServerProgress
    pass


class ServerProgress(NamedTuple):
    positions: Positions
    steps: int
    max_lead: int  # the most pushes that a worker was ahead of the slowest that still had data


class IsFinite(NamedTuple):  # -> bool
    pass


class EndPass(NamedTuple):  # -> Usage, after decay and eviction
    pass_: Pass
    passes: float | None  # the baseline's count, this pass included; None if the stats are to leave it out
    day_had_rows: bool = True


class Usage(NamedTuple):
    keys: int
    evicted: int
    memory_bytes: int


class GetDense(NamedTuple):  # -> DenseSlice
    pass


class Save(NamedTuple):  # -> None
    """Has a server capture its keys as they are now. Steps may follow at once."""

    kind: Literal["checkpoints", "inference"]
    folder: str
    full: bool  # if not, only what changed since the last save of that kind


class WriteSaves(NamedTuple):  # -> list[Saved], one for each pending Save, once all are written
    pass


class Saved(NamedTuple):
    files: list[FileInfo]


# Between any two


class Outage(NamedTuple):
    """Tells server 0 that a process is waiting for a store. It is repeated while the wait lasts."""

    rank: int
    awaited: str | None  # None when the wait is over


class Arrive(NamedTuple):  # -> list[str]: the endpoints of all ranks, once all have arrived
    """Tells rank 0 where a process listens in this generation. Only the ZeroMQ transport sends it."""

    rank: int
    endpoint: str


class Hello(NamedTuple):  # -> Identity
    pass


class Identity(NamedTuple):
    host: str
    pid: int


class Refusal(NamedTuple):
    """The answer to any request whose handler failed."""

    kind: str  # the name of the exception that the caller raises
    message: str
