"""A factorization machine: logistic regression, plus the dot product of every pair of embeddings."""

from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, SecondOrder, Standardize, zero_linear


class FactorizationMachine(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.pairs = SecondOrder()
        self.linear = zero_linear(schema.dense_size)

    def forward(self, batch: Batch) -> Tensor:
        return self.wide(batch) + self.pairs(batch) + self.linear(self.standardize(batch.dense))
