"""Chooses the device on which a worker computes."""

import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.errors import UserError


def pick_device(settings: TrainSettings, local_worker: int) -> torch.device:
    """Workers of a host take the GPUs that they see in turn. Counting those does not start CUDA."""
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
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
