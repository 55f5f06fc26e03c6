import torch


class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(schema.dense_size + schema.width)
        self.out = torch.nn.Linear(schema.dense_size + schema.width, 1)

    def forward(self, batch):
        return self.out(self.norm(torch.cat([batch.dense, batch.embeddings], 1)))
