"""Multi-gate mixture of experts: above a shared layer, each label mixes the same experts in its own way."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Gate, Standardize, StatsTerms, Tower, perceptron


class MMoE(nn.Module):
    replayable = True

    def __init__(
        self,
        schema: Schema,
        hidden: Sequence[int] = (64,),
        experts: int = 4,
        expert: Sequence[int] = (32,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.bottom = Tower(schema.dense_size, schema.pooled_width, hidden, dropout)
        sizes = [hidden[-1], *expert]
        self.experts = nn.ModuleList(perceptron(sizes, dropout) for _ in range(experts))
        self.gates = nn.ModuleList(Gate(sizes[0], experts) for _ in schema.labels)
        self.heads = nn.ModuleList(nn.Linear(sizes[0] + sizes[-1], 1) for _ in schema.labels)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        recent, shift = self.stats(batch)
        shared = self.bottom(self.standardize(batch.dense), batch.pooled, shift)
        outputs = [expert(shared) for expert in self.experts]
        # The heads also see the shared layer, through which a new model learns sooner.
        mixtures = [torch.cat([shared, gate(shared, outputs)], dim=1) for gate in self.gates]
        logits = [head(mixture) for head, mixture in zip(self.heads, mixtures, strict=True)]
        return torch.cat(logits, dim=1) + recent
