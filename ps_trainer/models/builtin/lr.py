"""Logistic regression: a weight for each id and for each dense value."""

from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, Standardize, StatsTerms, zero_linear


class LogisticRegression(nn.Module):
    replayable = True

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.linear = zero_linear(schema.dense_size)
        self.stats = StatsTerms(schema)

    def forward(self, batch: Batch) -> Tensor:
        recent, _ = self.stats(batch)
        return self.wide(batch) + self.linear(self.standardize(batch.dense)) + recent
