"""What a model is trained to minimise. Each objective is one module, and only this one chooses among them."""

from torch import nn

from ps_trainer.models.contract import Towers
from ps_trainer.models.objectives.base import Objective
from ps_trainer.models.objectives.in_batch import InBatchSoftmax
from ps_trainer.models.objectives.labels import LabelLosses
from ps_trainer.models.objectives.own_loss import OwnLoss


def objective_of(model: nn.Module) -> type[Objective]:
    if isinstance(model, Towers):
        return InBatchSoftmax
    return OwnLoss if callable(getattr(model, "loss", None)) else LabelLosses
