"""Chooses the device on which a worker computes."""

import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.errors import UserError
from ps_trainer.strategies import STRATEGIES


def pick_device(settings: TrainSettings, local_worker: int) -> torch.device:
    """Workers of a host take its GPUs in turn. Counting them does not start CUDA, so a fork may follow."""
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if 0 < count <= local_worker and STRATEGIES[settings.strategy].all_reduces:
        raise UserError(
            f"train.strategy: under {settings.strategy} each worker needs a GPU of its own, but this host "
            f"has {count} and runs more workers; run fewer on it"
        )
    if count:
        return torch.device("cuda", local_worker % count)
    if settings.device == "cuda":
        cause = "this host shows no GPU" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        raise UserError(f'train.device is "cuda", but {cause}. Set it to "cpu", or to "auto" to use any GPU')
    if settings.sync_batch_norm:
        raise UserError(
            'train.sync_batch_norm: torch offers it only on GPUs; remove it, or set train.device to "cuda"'
        )
    return torch.device("cpu")
