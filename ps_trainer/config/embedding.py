"""Settings of the embedding tables."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    field_serializer,
    field_validator,
    model_validator,
)

from ps_trainer.clock import MINUTES_PER_DAY
from ps_trainer.config.durations import parse_duration
from ps_trainer.config.section import Section

FLOAT16_MAX = 65504
MOST_DIM = 16_384
USUAL_BOUNDS = (-10.0, 10.0)
LEAST_HALF_LIFE = 0.1  # passes


def _half_life(value: Any) -> float | str:
    """A number of passes, or a duration as it is written."""
    if isinstance(value, str) and value.strip()[-1:].isalpha() and value.strip().lower() != "inf":
        parse_duration(value)
        return value
    try:
        if not isinstance(value, bool) and float(value) >= LEAST_HALF_LIFE:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"must be a duration such as 2h, a number of passes from {LEAST_HALF_LIFE}, or .inf")


HalfLife = Annotated[float | str, PlainValidator(_half_life), WithJsonSchema({"type": ["number", "string"]})]


class SparseOptimizer(Section):
    name: Literal["adagrad", "adagrad_elementwise", "sgd", "adam", "ftrl"] = "adagrad"
    """`adagrad` keeps one sum of squares for a key, `adagrad_elementwise` one for each weight."""
    lr: NonNegativeFloat | None = None
    """The learning rate, for gradients that are summed over the rows.

    By default 0.07 for `adagrad`, otherwise 0.15. It is scaled down where a row has more than ten ids.
    """
    initial_sum: NonNegativeFloat | None = None
    """Where AdaGrad's and FTRL's sum of squares starts. By default 0.03 for `adagrad`, otherwise 0.3."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam: the decay of its two moments."""
    eps: PositiveFloat = 1e-8
    """AdaGrad and Adam: added to the denominator."""
    l1: NonNegativeFloat = 0.0
    """FTRL: the L1 penalty."""
    l2: NonNegativeFloat = 0.0
    """FTRL: the L2 penalty."""

    def with_defaults(self) -> Self:
        defaults = (
            {"lr": 0.07, "initial_sum": 0.03} if self.name == "adagrad" else {"lr": 0.15, "initial_sum": 0.3}
        )
        return self.model_copy(update={key: v for key, v in defaults.items() if getattr(self, key) is None})


class TableSettings(Section):
    """What a feature may set for its own table."""

    dim: int = Field(9, ge=1, le=MOST_DIM)
    """Weights per key. A table with `init_from` takes it from that file."""
    dtype: Literal["float32", "float16"] = "float32"
    """What servers and checkpoints keep the weights as. Updates are computed in float32 either way."""
    optimizer: SparseOptimizer = SparseOptimizer()
    init_range: NonNegativeFloat = 0.01
    """A new key's weights are uniform within plus and minus this."""
    bounds: tuple[float, float] | None = None
    """Weights are clipped to this range after each update. By default ±10, or with `init_from` not at all."""
    admit_after: int = Field(1, ge=1, le=255)
    """An id becomes a key once it was seen this often."""
    expire_days: PositiveInt | None = None
    """Keys unseen for longer are deleted at the end of a day."""
    decay: float = Field(1.0, gt=0, le=1)
    """Shows and clicks are multiplied by this at the end of a day."""
    click_weight: NonNegativeFloat = 10.0
    """A key's score is `shows + click_weight * clicks`."""
    min_score: NonNegativeFloat = 0.0
    """Keys that score less are deleted at the end of a day."""

    @model_validator(mode="after")
    def _bounds_fit_the_type(self) -> Self:
        if self.dtype == "float16" and max(map(abs, self.bounds or USUAL_BOUNDS)) > FLOAT16_MAX:
            raise ValueError(
                f"float16 holds nothing beyond {FLOAT16_MAX}; narrow bounds, or set dtype to float32"
            )
        return self


class EmbeddingSettings(TableSettings):
    stats: tuple[HalfLife, ...] | None = Field(None, max_length=8)
    """Up to 8 half-lives of each key's counts, as durations or numbers of passes; `[]` for none.

    The default follows from `passes.minutes`, and is `[2h, 1d, .inf]` for hourly passes.
    """
    pairs: tuple[tuple[str, str], ...] | None = Field(None, max_length=64)
    """Up to 64 pairs of sparse features that get stats too; `[]` for none.

    By default all pairs of the first seven features, and none in a job of more than 12.
    """
    max_keys: PositiveInt | None = None
    """A cap on the keys of all tables together. The coldest are deleted between passes."""
    admission_mb: int = Field(64, gt=0, le=1 << 18)
    """Memory of all servers together for counting ids that are not admitted yet."""
    memory_mb: int | None = Field(None, gt=0, le=1 << 24)
    """Memory of each server for its keys. Beyond it the coldest move to a local disk, and nothing is lost."""
    spill_path: str | None = Field(None, min_length=1)
    """With `memory_mb`, a folder on that disk of each server's host. By default the temporary folder."""

    @field_validator("spill_path")
    @classmethod
    def _is_local(cls, path: str | None) -> str | None:
        if path and "://" in path:
            raise ValueError("is a URL, but must be a folder on a local disk")
        return path

    @field_validator("pairs", mode="before")
    @classmethod
    def _are_pairs(cls, pairs: Any) -> Any:
        is_list = isinstance(pairs, list | tuple)
        if pairs is not None and not (
            is_list and all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs)
        ):
            raise ValueError("write each pair as a list of two features, as in [[user, item], [user, shop]]")
        return pairs

    @field_serializer("stats")
    def _without_infinity(self, half_lives: tuple[float | str, ...] | None) -> Any:
        return half_lives and ["inf" if each == math.inf else each for each in half_lives]  # JSON lacks it

    def half_lives(self, minutes: int) -> tuple[float, ...]:
        """In passes of so many minutes, shortest first."""
        if self.stats is None:
            return max(2.0, 30 / minutes), max(24.0, MINUTES_PER_DAY / minutes), math.inf
        passes = (
            parse_duration(each) / 60 / minutes if isinstance(each, str) else each for each in self.stats
        )
        return tuple(sorted(set(passes)))
