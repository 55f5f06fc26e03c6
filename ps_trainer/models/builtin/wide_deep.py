"""Wide & Deep: a weight for each id, plus a net over all features."""

from collections.abc import Sequence

from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, Standardize, StatsTerms, Tower


class WideDeep(nn.Module):
    replayable = True

    def __init__(self, schema: Schema, hidden: Sequence[int] = (64,), dropout: float = 0.0) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.deep = Tower(schema.dense_size, schema.pooled_width, hidden, dropout)
        self.head = nn.Linear(hidden[-1], 1)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        recent, shift = self.stats(batch)
        deep = self.deep(self.standardize(batch.dense), batch.pooled, shift)
        return self.wide(batch) + self.head(deep) + recent
