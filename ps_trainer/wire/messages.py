"""Every message between the roles. A comment after a request names its answer."""

from typing import Literal, NamedTuple

import numpy as np

from ps_trainer.clock import Pass
from ps_trainer.data.rows import BadRow
from ps_trainer.data.splits import Split
from ps_trainer.store.donefile import Ref
from ps_trainer.table.keys import Keys

# A split's position is the index of its first batch that is not applied yet, or this.
DONE = 1 << 62
Positions = dict[int, int]


class Rates(NamedTuple):
    """Learning rates, before `train.schedule`."""

    dense: float
    tables: np.ndarray  # float32 by table number; 0 freezes a table
    trainable: np.ndarray  # bool by dense parameter


class Task(NamedTuple):
    """One sweep of the workers over a list of splits."""

    number: int
    pass_: Pass
    rates: Rates
    learn: bool = False  # or only score
    scores: bool = True  # whether reports carry them
    predictions: bool = False  # whether reports carry the columns of `data.keep` too
    batches_per_push: int = 1
    batches_per_split: int | None = None
    may_pause: bool = False
    probe: bool = False  # whether reports carry a Probe


# Worker to server


class Span(NamedTuple):
    """The batches of a split from position `first` up to position `stop`."""

    split: int
    first: int
    stop: int


class Pull(NamedTuple):
    ticket: int  # the push for these keys names them by this
    keys: list[Keys]  # by group of tables
    with_state: bool  # for geo: with the optimizer's state, and in bfloat16


class SparseUpdate(NamedTuple):
    values: np.ndarray  # for each pulled key its summed gradient, or under geo its difference in bfloat16
    shows: np.ndarray
    clicks: np.ndarray


class Update(NamedTuple):
    rows: int
    steps: int
    sparse: list[SparseUpdate]  # by group of tables
    dense: np.ndarray  # the mean gradient, or under geo the difference
    used: np.ndarray  # bool by dense parameter: whether it has a gradient
    buffers: np.ndarray


class Scored(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    weights: np.ndarray | None
    keep: bytes | None  # an Arrow stream


class Probe(NamedTuple):
    """What the weights make of some rows whose inputs differ."""

    rows: int
    finite_range: tuple[float, float] | None  # of the scores; None if not one is finite


class Report(NamedTuple):
    """What became of a push's rows. It travels with the push, so it counts exactly when the push does."""

    rows: int
    left_out: dict[str, int]
    bad_samples: list[BadRow]
    scored: Scored | None
    probe: Probe | None = None


class Push(NamedTuple):
    ticket: int
    spans: list[Span]
    update: Update | None  # None when no row was trained on; the push still moves the positions
    report: Report | None  # only for server 0


class Step(NamedTuple):  # -> Weights, or None without a pull
    worker: int
    push: Push | None
    pull: Pull | None


class Weights(NamedTuple):
    sparse: list[np.ndarray]
    dense: np.ndarray
    buffers: np.ndarray
    steps: int
    pause: bool  # push what was pulled, then pull no more


# Pass loop and workers


class Assignment(NamedTuple):
    number: int
    split: Split
    position: int


class Work(NamedTuple):  # -> Effort, once all of the worker's pushes are applied
    task: Task
    assignments: list[Assignment]
    ask_for_more: bool
    workers: int  # how many take part


class NextSplit(NamedTuple):  # -> Assignment, or None
    pass


class Effort(NamedTuple):
    seconds: float
    bytes_sent: int  # in both directions


# Pass loop and servers


class Dense(NamedTuple):
    """The dense net, or one server's slice of it."""

    weights: np.ndarray
    buffers: np.ndarray
    state: np.ndarray  # the optimizer's, [slots, weights]
    steps: np.ndarray  # the optimizer's, by parameter


class Restore(NamedTuple):  # -> the number of keys
    checkpoint: Ref | None
    warm: bool  # whether it is in the output of `warm_start`
    dense: Dense
    offsets: np.ndarray  # where each parameter starts in the whole net's weights
    steps: int


class Begin(NamedTuple):  # -> None
    """Sent again for the same task after a pause or a worker's death. No position moves back then."""

    task: Task
    positions: Positions
    workers: list[int]
    pause_after_steps: int | None


class GetProgress(NamedTuple):  # -> Progress
    pass


class Progress(NamedTuple):
    positions: Positions
    steps: int
    max_lead: int  # the most pushes that a worker was ahead of the slowest that still had data


class IsFinite(NamedTuple):  # -> bool
    pass


class EndPass(NamedTuple):  # -> Usage
    pass_: Pass


class Usage(NamedTuple):
    keys: int
    evicted: int
    memory_bytes: int


class GetDense(NamedTuple):  # -> Dense
    pass


class Save(NamedTuple):  # -> list[FileInfo]
    kind: Literal["checkpoints", "inference"]
    folder: str
    full: bool


# Anyone to anyone


class Hello(NamedTuple):  # -> Identity
    pass


class Identity(NamedTuple):
    host: str
    pid: int


class Refusal(NamedTuple):
    """The answer to any request whose handler failed."""

    kind: str
    message: str
