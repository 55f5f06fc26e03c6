"""DLRM: the dense values become one more embedding, and a net reads the dot products of all pairs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, Standardize, StatsTerms, Tower, perceptron


class DLRM(nn.Module):
    replayable = True
    pairs: Tensor

    def __init__(
        self,
        schema: Schema,
        bottom: Sequence[int] = (64,),
        hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        dim = max(schema.sparse_dims.values(), default=1)
        count = len(schema.sparse_dims) + 1
        first, second = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.bottom = perceptron([schema.dense_size, *bottom, dim])[:-2]  # an embedding needs no ReLU
        self.top = Tower(dim, len(self.pairs), hidden, dropout)
        self.head = nn.Linear(hidden[-1], 1)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        dense = self.bottom(self.standardize(batch.dense))
        vectors = torch.cat([dense.unsqueeze(1), batch.fields], dim=1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        recent, shift = self.stats(batch)
        return self.wide(batch) + self.head(self.top(dense, products, shift)) + recent
