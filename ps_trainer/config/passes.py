"""Settings of the passes: when they run, how they are judged, and what is kept and published after them."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.config.days import MinuteRange, as_written, parse_days
from ps_trainer.config.problems import nearest
from ps_trainer.config.section import Section

# What holds where a key is not set. Each count is right for passes of an hour or more, and the minutes beside
# it take over for shorter ones.
CHECKPOINT_MINUTES = 10
FULL_CHECKPOINT_EVERY = 24
RETAINED, RETAINED_MINUTES = 3, 180
WARMUP_PASSES = 3


def _read_days(days: Any) -> str:
    text = str(as_written(days))
    parse_days(text)
    return text


def _divides_a_day(minutes: int) -> int:
    if MINUTES_PER_DAY % minutes:
        raise ValueError(f"{minutes} does not divide a day of 1440; choose one such as 5, 15, 60 or 1440")
    return minutes


def _is_known(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones = sorted(available_timezones())
        by_city = {zone.rpartition("/")[2]: zone for zone in zones}
        meant = nearest(name, zones) or by_city.get(nearest(name, by_city) or "")
        fix = f"did you mean {meant}?" if meant else "write one such as UTC or Asia/Shanghai"
        raise ValueError(f'"{name}" is not the name of a time zone; {fix}') from None
    return name


Days = Annotated[str, BeforeValidator(_read_days)]
Minutes = Annotated[PositiveInt, AfterValidator(_divides_a_day)]
TimeZone = Annotated[str, AfterValidator(_is_known)]


class PassSettings(Section):
    days: Days
    """`20240101+7` is seven days, `20240101+` never ends, `20240101..20240107` includes its last day."""
    minutes: Minutes = 60
    """Data per pass. It divides 1440."""
    timezone: TimeZone = "UTC"
    """The clock that partition names are written in."""
    checkpoint_every: PositiveInt | None = None
    """Passes between checkpoints. By default 1, or as many as fit in 10 minutes.

    There is also one at the end of each day and of the run.
    """
    checkpoint_steps: PositiveInt | None = None
    """Within a pass, a provisional checkpoint is taken every so many steps."""
    full_checkpoint_every: PositiveInt | None = None
    """At least every so many checkpoints, one is full. The others hold only what changed.

    By default 24. Where 24 cover less than a day, a full one may wait for up to a day.
    """
    dump_every: PositiveInt = 1
    """Passes between dumps. There is also one at the end of each day and of the run."""
    save_predictions: bool = False
    """Writes each row's score from before it was trained on."""
    max_batches: PositiveInt | None = None
    """A cap on the batches of a pass, spread over its splits. The other rows are counted as left out."""

    @cached_property
    def span(self) -> MinuteRange:
        return parse_days(self.days)

    @property
    def dump_minutes(self) -> int:
        return min(self.dump_every * self.minutes, MINUTES_PER_DAY)

    @property
    def passes_per_checkpoint(self) -> int:
        return self.checkpoint_every or max(CHECKPOINT_MINUTES // self.minutes, 1)


class DumpSettings(Section):
    min_score: NonNegativeFloat = 0.0
    """Only keys with at least this score are published."""
    dtype: Literal["float32", "float16"] = "float32"
    """The precision of published embeddings."""


class RetentionSettings(Section):
    checkpoints: PositiveInt | None = None
    """How many of the newest checkpoints are kept. By default 3, or those of 3 hours if that is more."""
    days: NonNegativeInt = 7
    """Day-end checkpoints are kept for so many days as well."""
    dumps: PositiveInt | None = None
    """How many of the newest dumps are kept. By default 3, or those of 3 hours if that is more."""


class GuardSettings(Section):
    label: str | None = None
    """The label that `min_auc`, `max_auc_drop` and `rate_band` are about. By default the first."""
    min_auc: float | None = Field(None, ge=0, le=1)
    """The least AUC of a healthy pass."""
    max_auc_drop: PositiveFloat | None = None
    """How far AUC may fall below the median of the last 24 healthy passes."""
    rate_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """The range of predicted over actual rate, such as `[0.5, 2]`."""
    min_rows: PositiveInt = 1000
    """The three limits are checked on at least so many rows. Smaller passes are pooled."""
    warmup_passes: NonNegativeInt | None = None
    """`min_auc` and `rate_band` apply only after a new model has had so many passes of `min_rows` rows.

    By default 3, and at least 3 hours of data.
    """
    action: Literal["hold", "rollback", "stop", "warn"] = "hold"
    """What follows an unhealthy pass. `hold` trains on without publishing, and `warn` publishes it."""
    max_rollbacks: NonNegativeInt = 3
    """After so many rollbacks in a row the next bad pass is trained on, under a hold."""
    lr_factor: float = Field(1.0, gt=0, le=1)
    """Each rollback multiplies all learning rates by this, from the pass that it leaves out."""

    @field_validator("rate_band")
    @classmethod
    def _is_in_order(cls, band: tuple[float, float] | None) -> tuple[float, float] | None:
        if band and band[0] >= band[1]:
            raise ValueError("must be a lower and then a higher number, such as [0.5, 2]")
        return band


class HoldoutSettings(Section):
    path: str | None = None
    """A file or folder of labelled rows, scored after each pass and never trained on."""
    metric: Literal["auc", "logloss", "rmse"] = "logloss"
    """The metric that `keep_best` and `patience` compare."""
    keep_best: bool = False
    """Checkpoints each best pass so far, and keeps that checkpoint."""
    patience: PositiveInt | None = None
    """The run ends after so many passes in a row that are not the best."""

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if self.path is None and (self.keep_best or self.patience):
            raise ValueError("keep_best and patience go by held-out rows; set holdout.path")
        return self
