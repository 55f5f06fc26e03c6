"""Settings of the embedding tables."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ps_trainer.config.section import Section


class SparseOptimizer(Section):
    name: Literal["adagrad", "adagrad_elementwise", "sgd", "adam", "ftrl"] = "adagrad"
    """`adagrad` keeps one sum of squares for a key, `adagrad_elementwise` one for each weight."""
    lr: NonNegativeFloat = 0.15
    """The learning rate, for gradients that are summed over the batch."""
    initial_sum: NonNegativeFloat = 0.3
    """AdaGrad and FTRL: where the sum of squared gradients starts."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Adam: the decay of its two moments."""
    eps: PositiveFloat = 1e-8
    """AdaGrad and Adam: added to the denominator."""
    l1: NonNegativeFloat = 0.0
    """FTRL: the L1 penalty."""
    l2: NonNegativeFloat = 0.0
    """FTRL: the L2 penalty."""


class TableSettings(Section):
    """What a feature may set for its own table."""

    dim: int = Field(9, ge=1, le=512)
    """Weights per key."""
    optimizer: SparseOptimizer = SparseOptimizer()
    init_range: NonNegativeFloat = 0.01
    """A new key's weights are uniform within plus and minus this."""
    bounds: tuple[float, float] = (-10.0, 10.0)
    """Weights are clipped to this range after each update."""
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


class EmbeddingSettings(TableSettings):
    max_keys: PositiveInt | None = None
    """A cap on the keys of all tables together. The coldest are deleted between passes."""
    admission_mb: int = Field(64, gt=0, le=1 << 18)
    """Memory of all servers together for counting ids that are not admitted yet."""
