"""Retrieval: one net makes a vector of the query and another of the item. The score is their dot product."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.layers import Standardize, perceptron
from ps_trainer.models.linear import Linear


class TwoTower(Towers):
    replayable = True

    def __init__(
        self,
        schema: Schema,
        towers: Mapping[str, Sequence[str]],
        hidden: Sequence[int] = (64,),
        dim: int = 32,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(schema, towers)
        self.nets = nn.ModuleList(_Net(schema, own, hidden, dim, dropout) for own in self.towers.values())

    def embed(self, batch: Batch, tower: str) -> Tensor:
        return self.nets[list(self.towers).index(tower)](batch)


class _Net(nn.Module):
    dense_columns: Tensor
    pooled_columns: Tensor
    stats_columns: Tensor

    def __init__(
        self, schema: Schema, own: list[str], hidden: Sequence[int], dim: int, dropout: float
    ) -> None:
        super().__init__()
        stats_sizes = {name: schema.stats_size // len(schema.sparse_dims) for name in schema.sparse_dims}
        for kind, sizes in (
            ("dense", schema.dense_sizes),
            ("pooled", schema.sparse_dims),
            ("stats", stats_sizes),
        ):
            owners = [name for name, size in sizes.items() for _ in range(size)]
            columns = [at for at, name in enumerate(owners) if name in own]
            if kind == "stats":  # the residual is left out, since scores here are no rates
                names = cycle(schema.stats_inputs)
                columns = [at for at in columns if not next(names).startswith("residual")]
            self.register_buffer(
                f"{kind}_columns", torch.tensor(columns, dtype=torch.int64), persistent=False
            )
        width = len(self.dense_columns) + len(self.pooled_columns) + len(self.stats_columns)
        self.standardize = Standardize(len(self.dense_columns))
        self.deep = nn.Sequential(*perceptron([width, *hidden], dropout), Linear([width, *hidden][-1], dim))
        self.direct = Linear(width, dim, bias=False)

    def forward(self, batch: Batch) -> Tensor:
        dense = self.standardize(batch.dense.index_select(1, self.dense_columns))
        pooled = batch.pooled.index_select(1, self.pooled_columns)
        inputs = torch.cat([dense, pooled, batch.stats.index_select(1, self.stats_columns)], dim=1)
        return self.direct(inputs) + self.deep(inputs)
