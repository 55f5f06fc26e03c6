"""A factorization machine: logistic regression, plus the dot product of every pair of embeddings."""

from torch import Tensor

from ps_trainer.models.builtin.lr import LogisticRegression
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import SecondOrder


class FactorizationMachine(LogisticRegression):
    replayable = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.pairs = SecondOrder()

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(batch) + self.pairs(batch)
