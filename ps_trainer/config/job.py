"""Settings of the job as a whole: its passes, what it keeps and publishes, and where it runs."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ps_trainer.config.data import DataSettings
from ps_trainer.config.embedding import EmbeddingSettings
from ps_trainer.config.section import Section
from ps_trainer.config.training import ModelSettings, Stage, TrainSettings


class PassSettings(Section):
    days: str
    """`20240101+7` is seven days, `20240101+` never ends, `20240101..20240107` includes its last day."""
    minutes: PositiveInt = 60
    """Data per pass. It divides 1440."""
    timezone: str = "UTC"
    """The clock that partition names are written in."""
    checkpoint_every: PositiveInt = 1
    """Passes between checkpoints. There is also one at the end of each day and of the run."""
    checkpoint_steps: PositiveInt | None = None
    """Within a pass, a provisional checkpoint is taken every so many steps."""
    full_checkpoint_every: PositiveInt = 24
    """At least every so many checkpoints, one is full. The others hold only what changed."""
    dump_every: PositiveInt = 1
    """Passes between dumps. There is also one at the end of each day and of the run."""
    save_predictions: bool = False
    """Writes each row's score from before it was trained on."""
    max_batches: PositiveInt | None = None
    """A cap on the batches of a pass, spread over its splits. The other rows are counted as left out."""


class DumpSettings(Section):
    min_score: NonNegativeFloat = 0.0
    """Only keys with at least this score are published."""
    dtype: Literal["float32", "float16"] = "float32"
    """The precision of published embeddings."""


class RetentionSettings(Section):
    checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept."""
    days: NonNegativeInt = 0
    """Day-end checkpoints are kept for so many days as well."""
    dumps: PositiveInt = 3
    """How many of the newest dumps are kept."""


class GuardSettings(Section):
    min_auc: float | None = Field(None, ge=0, le=1)
    """The least AUC of a healthy pass."""
    max_auc_drop: PositiveFloat | None = None
    """How far AUC may fall below the median of the last 24 judged passes."""
    rate_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The range of predicted over actual rate, such as `[0.5, 2]`."""
    min_rows: PositiveInt = 1000
    """A pass with fewer rows is not judged by the three limits above."""
    warmup_passes: NonNegativeInt = 3
    """`min_auc` and `rate_band` spare a new model for so many passes of enough rows."""
    action: Literal["rollback", "hold", "stop"] = "rollback"
    """What follows an unhealthy pass."""
    max_rollbacks: NonNegativeInt = 3
    """After so many rollbacks in a row the data counts as real drift: it is trained on, under a hold."""
    lr_factor: float = Field(1.0, gt=0, le=1)
    """Each rollback multiplies all learning rates by this."""


class HoldoutSettings(Section):
    path: str | None = None
    """A file or folder of labelled rows, scored after each pass and never trained on."""
    metric: Literal["auc", "logloss", "rmse"] = "logloss"
    """What `keep_best` and `patience` go by."""
    keep_best: bool = False
    """Checkpoints each best pass so far, and keeps that checkpoint."""
    patience: PositiveInt | None = None
    """The run ends after so many passes in a row that are not the best."""


class ClusterSettings(Section):
    servers: int = Field(1, ge=1, le=1024)
    """Under a launcher, these are the first ranks."""
    workers: PositiveInt = 2
    """Under a launcher, all the other ranks are workers."""
    timeout_seconds: PositiveFloat = 20
    """A process that is silent for so long counts as dead."""
    max_restarts: NonNegativeInt = 5
    """The job fails after so many restarts without a commit in between."""


class MonitorSettings(Section):
    threshold: float = Field(0.5, gt=0, lt=1)
    """The score from which a row counts as predicted positive, for precision, recall and the like."""


class Config(Section):
    output: str
    """Where checkpoints, dumps, logs and the donefile go: a path or any fsspec URL."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """What fsspec needs to open `output` and `warm_start`, such as credentials."""
    warm_start: str | None = None
    """Another run's output, or one of its checkpoints, for a new job to start from."""
    seed: NonNegativeInt = 0
    """Decides initial weights, dropout, shuffling and sampling."""
    passes: PassSettings
    data: DataSettings
    model: ModelSettings = ModelSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    train: TrainSettings = TrainSettings()
    stages: tuple[Stage, ...] = ()
    dump: DumpSettings = DumpSettings()
    retention: RetentionSettings = RetentionSettings()
    guard: GuardSettings = GuardSettings()
    holdout: HoldoutSettings = HoldoutSettings()
    cluster: ClusterSettings = ClusterSettings()
    monitor: MonitorSettings = MonitorSettings()
