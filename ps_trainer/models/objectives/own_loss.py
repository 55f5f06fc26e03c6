"""The objective of a model that has a method `loss(logits, labels)`."""

from typing import Any

import numpy as np
from torch import Tensor

from ps_trainer.config import Config
from ps_trainer.errors import UserError
from ps_trainer.models.objectives.base import LossInputs, Objective, Outputs
from ps_trainer.models.scores import to_logits
from ps_trainer.spec import ModelSpec

_NOT_BY_ROW = (
    "model.name: loss(logits, labels) must return a tensor with one loss for each row, such as "
    'reduction="none" gives. Their mean will do only if rows are neither weighted nor sampled'
)


class OwnLoss(Objective):
    """The root is the result of `loss`: the rows' losses as [rows, any], or their mean."""

    scales_labels = False  # a loss such as Poisson's needs the labels as they are

    def __init__(self, config: Config, model: Any) -> None:
        super().__init__(config, model)
        labels = config.spec.data.labels
        self._weighs_labels = any(each.weight != 1 or each.optional or each.given for each in labels)

    @staticmethod
    def check(spec: ModelSpec) -> None:
        losses = {name for label in spec.data.labels for name in label.losses}
        if ignored := sorted(losses & {"fake_negative", "pairwise", "softmax"}):
            raise UserError(
                f"model.name: {spec.name} has a method loss, which would replace {ignored[0]}; remove one"
            )

    def outputs(self, model: Any, output: Tensor, targets: Tensor) -> Outputs:
        rows = len(targets)
        logits = to_logits(output, rows, self.schema)
        losses = model.loss(output.float(), targets.view(output.shape))
        if not isinstance(losses, Tensor) or losses.shape[:1] not in ((), (rows,)):
            raise UserError(_NOT_BY_ROW)
        return Outputs(logits, losses.reshape(rows, -1) if losses.ndim else losses)

    def gradient(self, inputs: LossInputs) -> np.ndarray:
        rows, shape = inputs.rows, inputs.root.shape
        if shape == rows.labels.shape:
            return self.weights(rows)
        if self._weighs_labels:
            raise UserError(
                "model.name: loss(logits, labels) must return a loss for each row and label, in the shape of "
                "the logits, since data.label has optional, given or a weight"
            )
        if rows.weights is None:  # a single number is a mean, as torch's losses give by default
            return np.full(shape, 1 if shape else len(rows), np.float32)
        if not shape:
            raise UserError(_NOT_BY_ROW)
        return np.tile(rows.weights[:, None], shape[1])
