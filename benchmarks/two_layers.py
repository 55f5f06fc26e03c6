"""The plainest model file that a user would write, to compare with the default model."""

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize


class TwoLayers(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.norm = Standardize(schema.dense_size)
        size = schema.dense_size + schema.pooled_width + schema.stats_size
        self.layers = nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(torch.cat([self.norm(batch.dense), batch.pooled, batch.stats], dim=1))
