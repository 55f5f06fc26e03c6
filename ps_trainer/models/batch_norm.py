"""`train.sync_batch_norm`: BatchNorm over the batches of all workers, which torch offers on GPUs."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class SharedBatchNorm(nn.SyncBatchNorm):
    """Synchronises only while `is_shared`, since that requires all workers to call it equally often."""

    is_shared = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input) if self.is_shared else _BatchNorm.forward(self, input)


def convert_batch_norms(model: nn.Module) -> list[SharedBatchNorm]:
    """Replaces the model's BatchNorm layers, and returns the new ones. Their state keeps its names."""
    layers = [
        each
        for each in nn.SyncBatchNorm.convert_sync_batchnorm(model).modules()
        if type(each) is nn.SyncBatchNorm
    ]
    for layer in layers:
        layer.__class__ = SharedBatchNorm
    return [each for each in layers if isinstance(each, SharedBatchNorm)]
