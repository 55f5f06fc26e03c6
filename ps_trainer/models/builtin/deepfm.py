"""DeepFM: a factorization machine and a net, over the same embeddings."""

from collections.abc import Sequence

from torch import Tensor

from ps_trainer.models.builtin.wide_deep import WideDeep
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import SecondOrder


class DeepFM(WideDeep):
    replayable = True

    def __init__(self, schema: Schema, hidden: Sequence[int] = (64,), dropout: float = 0.0) -> None:
        super().__init__(schema, hidden, dropout)
        self.pairs = SecondOrder()

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch) + self.pairs(batch)
