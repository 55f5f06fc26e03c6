"""Progressive layered extraction: levels of experts, some of them one label's own and some shared."""

from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Gate, Standardize, StatsTerms, Tower, perceptron


class PLE(nn.Module):
    """`levels` has the width of each level's experts. A level has `own` for each label, and `shared` more."""

    replayable = True

    def __init__(
        self,
        schema: Schema,
        hidden: Sequence[int] = (64,),
        levels: Sequence[int] = (32, 32),
        own: int = 1,
        shared: int = 2,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.bottom = Tower(schema.dense_size, schema.pooled_width, hidden, dropout)
        sizes, counts = [hidden[-1], *levels], [own] * len(schema.labels) + [shared]
        self.levels = nn.ModuleList(_Level(pair, counts, dropout) for pair in pairwise(sizes))
        self.heads = nn.ModuleList(nn.Linear(sizes[0] + sizes[-1], 1) for _ in schema.labels)
        self.stats = StatsTerms(schema, hidden[0])

    def forward(self, batch: Batch) -> Tensor:
        recent, shift = self.stats(batch)
        bottom = self.bottom(self.standardize(batch.dense), batch.pooled, shift)
        paths = [bottom] * (len(self.heads) + 1)
        for level in self.levels:
            paths = level(paths)
        # The heads also see the bottom layer, through which a new model learns sooner.
        logits = [
            head(torch.cat([bottom, path], dim=1)) for head, path in zip(self.heads, paths, strict=False)
        ]
        return torch.cat(logits, dim=1) + recent


class _Level(nn.Module):
    """Each label's path mixes its own and the shared experts. A last path mixes them all."""

    def __init__(self, sizes: Sequence[int], counts: list[int], dropout: float) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            nn.ModuleList(perceptron(sizes, dropout) for _ in range(n)) for n in counts
        )
        choices = [own + counts[-1] for own in counts[:-1]] + [sum(counts)]
        self.gates = nn.ModuleList(Gate(sizes[0], count) for count in choices)

    def forward(self, paths: list[Tensor]) -> list[Tensor]:
        *owns, shared = (
            [each(path) for each in experts.children()]
            for experts, path in zip(self.experts, paths, strict=True)
        )
        choices = [own + shared for own in owns] + [[*chain(*owns), *shared]]
        return [gate(path, each) for gate, path, each in zip(self.gates, paths, choices, strict=True)]
