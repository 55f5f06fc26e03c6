"""Settings of the embedding tables."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    WithJsonSchema,
    field_serializer,
    field_validator,
    model_validator,
)

from ps_trainer.config.section import Section

FLOAT16_MAX = 65504
MOST_DIM = 16_384
USUAL_BOUNDS = (-10.0, 10.0)
HalfLife = Annotated[float, Field(ge=0.1, allow_inf_nan=True), WithJsonSchema({"type": ["number", "string"]})]


class SparseOptimizer(Section):
    name: Literal["adagrad", "adagrad_elementwise", "sgd", "adam", "ftrl"] = "adagrad"
    """`adagrad` keeps one sum of squares for a key, `adagrad_elementwise` one for each weight."""
    lr: NonNegativeFloat | None = None
    """For a batch's summed gradients, shared among a row's ids beyond ten. 0.07 for `adagrad`, else 0.15."""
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
    stats: tuple[HalfLife, ...] = Field((2.0, 24.0, math.inf), max_length=8)
    """Half-lives in passes of each key's counts, or `[]` for none."""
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

    @field_validator("stats", mode="wrap")
    @classmethod
    def _null_is_the_default(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return validate(cls.model_fields["stats"].default if value is None else value)

    @field_validator("stats")
    @classmethod
    def _shortest_first(cls, half_lives: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(half_lives)))

    @field_serializer("stats", when_used="json")
    def _without_infinity(self, half_lives: tuple[float, ...]) -> list[float | str]:
        return ["inf" if math.isinf(each) else each for each in half_lives]  # JSON has no such number
