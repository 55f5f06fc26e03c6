"""Settings of the model and of how it is trained."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from ps_trainer.config.days import as_written
from ps_trainer.config.labels import Loss, LossTerm
from ps_trainer.config.section import Section
from ps_trainer.strategies import STRATEGIES

if TYPE_CHECKING:
    StrategyName = str
else:
    StrategyName = Literal[tuple(STRATEGIES)]

Decay = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    name: str = "wide_deep"
    """A built-in model, `file.py:Class` or `package.module:Class`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of the model's constructor."""


class DenseOptimizer(Section):
    name: Literal["adam", "adamw", "adagrad", "sgd"] = "adam"
    """Each is the optimizer of that name in `torch.optim`."""
    lr: NonNegativeFloat = 0.002
    """The learning rate, for gradients that are averaged over the batch."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam and AdamW: the decay of the two moments."""
    eps: PositiveFloat | None = None
    """Added to the denominator. By default as in torch: 1e-8, and 1e-10 for AdaGrad."""
    weight_decay: NonNegativeFloat | None = None
    """By default as in torch: 0, and 0.01 for AdamW."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD: the momentum."""


class RateSchedule(Section):
    warmup_steps: NonNegativeInt = 0
    """All learning rates rise linearly over the job's first so many steps."""
    cosine_steps: PositiveInt | None = None
    """After the warm-up they fall along a cosine of so many steps, and then start over."""
    min_factor: float = Field(0.0, ge=0, le=1)
    """The share of the learning rate that is left at the bottom of the cosine."""


class Override(Section):
    """Settings that take the place of others, for a stage or a phase. What is left out stays as it is."""

    dense_lr: NonNegativeFloat | None = None
    """Replaces `train.optimizer.lr`."""
    embedding_lr: NonNegativeFloat | None = None
    """Replaces the learning rate of every table."""
    path: tuple[str, ...] | None = Field(None, min_length=1)
    """Replaces `data.path`."""
    freeze: tuple[str, ...] | None = None
    """Replaces `train.freeze`."""


class Phase(Override):
    """One of several runs through each pass. What it leaves out is as in the rest of the config."""

    name: str = Field(min_length=1)
    """What the model sees as `batch.phase`."""


class Stage(Override):
    """Other values from a given pass on. What a stage leaves out stays as it was before it."""

    start: str
    """The first pass of the stage: `DAY` or `DAY/PASS`."""
    negative_rate: float | None = Field(None, gt=0, le=1)
    """Replaces `data.negative_rate`."""

    _start_as_text = field_validator("start", mode="before")(as_written)


class TrainSettings(Section):
    strategy: StrategyName = "async"
    """How workers and servers keep in step. `half-async` is accepted too."""
    batch_size: PositiveInt = 512
    """Rows per worker and step."""
    optimizer: DenseOptimizer = DenseOptimizer()
    rehearse: bool = True
    """After a small pass, the dense net takes more steps on recent rows."""
    average_steps: PositiveInt = 100
    """The served dense net is a moving average of the trained one over so many steps. 1 turns that off."""
    score: Literal["served", "pass", "batch"] = "served"
    """The model that metrics are about: the served one, the weights before the pass, or before each batch."""
    merge_steps: PositiveInt | None = None
    """Steps whose gradients make one push: 4 under `half_async`; under `async` more as a pass goes on."""
    max_staleness: PositiveInt = 2
    """`half_async`: pushes that a worker may be ahead of the slowest."""
    push_num: PositiveInt = 100
    """`geo`: local steps between two pushes."""
    accumulate: PositiveInt = 1
    """Batches whose gradients make one update."""
    clip_norm: PositiveFloat | None = None
    """A worker's gradient is scaled down to this norm, taken over its mean per row."""
    loss: Loss = (LossTerm(),)
    """A loss, or a list of losses to add up. A model's own `loss` method takes their place."""
    scale_labels: bool | None = None
    """`squared`: a new net learns standardised labels. By default true, unless it has its own `loss`."""
    schedule: RateSchedule = RateSchedule()
    freeze: tuple[str, ...] = ()
    """Patterns, such as `deep.*`, of dense parameters and tables that are not updated."""
    phases: tuple[Phase, ...] = ()
    """Trains each pass once for each of these, in order. The first gives the metrics, and is served."""
    device: Literal["cpu", "cuda", "auto"] = "cpu"
    """Where workers run the model. Each takes one GPU, by its rank on the host."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of training. `auto` uses bf16 for large linear layers, where the hardware has it."""
    replay: bool = True
    """On a CPU, a model that declares itself `replayable` repeats a recording in place of its Python."""
    sync_batch_norm: bool = False
    """`collective` on GPUs: BatchNorm takes its mean and variance over the batches of all workers."""
