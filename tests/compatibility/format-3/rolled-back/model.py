import torch
from sizes import HIDDEN

from ps_trainer.models.layers import FirstOrder, Standardize, Tower


class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.standardize = Standardize(schema.dense_size)
        self.wide = FirstOrder(schema)
        self.deep = Tower(schema.dense_size, schema.pooled_width, [HIDDEN])
        self.out = torch.nn.Linear(HIDDEN, 1)

    def forward(self, batch):
        logits = self.wide(batch) + self.out(self.deep(self.standardize(batch.dense), batch.pooled))
        return logits if logits.abs().max() < 50 else logits.clamp(-50, 50)
