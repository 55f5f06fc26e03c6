"""The Deep Interest Network: attention weights a history of ids by their relevance to the target."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import FirstOrder, Standardize, StatsTerms, Tower, perceptron


class DIN(nn.Module):
    """A history is a sequence that has a target: the first pooled feature with the same table."""

    replayable = True

    def __init__(
        self,
        schema: Schema,
        attention: Sequence[int] = (32,),
        hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.targets = _find_targets(schema)
        dims = [schema.sparse_dims[history] for history in self.targets]
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.attention = nn.ModuleList(Attention(dim, attention) for dim in dims)
        self.deep = Tower(schema.dense_size, schema.pooled_width + 2 * sum(dims), hidden, dropout)
        self.head = nn.Linear(hidden[-1], 1)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        parts = [batch.pooled]
        for attend, (history, target) in zip(self.attention, self.targets.items(), strict=True):
            interest = attend(batch.sparse[history], batch.mask[history], batch.sparse[target])
            parts += [interest, interest * batch.sparse[target]]
        recent, shift = self.stats(batch)
        deep = self.deep(self.standardize(batch.dense), torch.cat(parts, dim=1), shift)
        return self.wide(batch) + self.head(deep) + recent


class Attention(nn.Module):
    """A weighted sum of the history. The weights are not normalised, so the sum shows a match's strength."""

    def __init__(self, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        sizes = [3 * dim, *hidden]
        self.relevance = nn.Sequential(*perceptron(sizes), nn.Linear(sizes[-1], 1))

    def forward(self, history: Tensor, mask: Tensor, target: Tensor) -> Tensor:
        target = target.unsqueeze(1).expand_as(history)
        match = history * target
        # With the plain dot product added, an id attends to itself before the net has learned anything.
        relevance = self.relevance(torch.cat([history, target, match], dim=2)) + match.sum(2, keepdim=True)
        return (relevance.sigmoid() * mask.unsqueeze(2) * history).sum(1)


def _find_targets(schema: Schema) -> dict[str, str]:
    pooled = {table: name for name, table in reversed(schema.tables.items()) if name not in schema.sequences}
    targets = {name: target for name in schema.sequences if (target := pooled.get(schema.tables[name]))}
    if not targets:
        raise UserError(
            "model.name: din needs a sequence that shares the table of its target, such as "
            'data.sparse: [item, {name: history, separator: "|", sequence: 20, table: item}]'
        )
    return targets
