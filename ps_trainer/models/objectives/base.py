"""The interface of an objective.

An objective has two halves. `run` and `outputs` use torch, so autograd differentiates them, and a replay
records them. They end in a tensor called the root. `gradient` uses NumPy, and gives the loss's gradient with
respect to the root. Training never needs the value of the loss.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ps_trainer.config import Config
from ps_trainer.config.labels import LABEL_REQUIRED
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.scores import to_logits
from ps_trainer.spec import ModelSpec


class Outputs(NamedTuple):
    logits: Tensor  # float32 [rows, labels]
    root: Tensor  # where the backward pass starts


class LossInputs(NamedTuple):
    rows: Rows
    root: np.ndarray
    scores: np.ndarray
    targets: np.ndarray  # the labels, standardised if the job scales them, and 0 where they are unknown
    item_shows: np.ndarray | None  # each row's show count for `Objective.item_feature`


class Retrieval(NamedTuple):
    """What recall is computed from."""

    vectors: np.ndarray  # each row's query and item vectors, side by side
    item_feature: int | None


class Objective(ABC):
    scales_labels = True  # the default of `train.scale_labels`
    has_prior = True  # whether a new model's scores start at each label's rate
    compares_rows = False  # whether a row's loss depends on the other rows of its batch
    item_feature: int | None = None  # the index of a sparse feature whose show counts the loss needs

    def __init__(self, config: Config, model: Any) -> None:
        self.schema = Schema.of(config.spec)
        self._label_weights = np.array([label.weight for label in config.spec.data.labels], np.float32)

    @staticmethod
    def check(spec: ModelSpec) -> None:
        """Raises a UserError if this objective cannot train the spec's labels."""
        if spec.data.labels[0].implied:
            raise UserError(LABEL_REQUIRED)

    def run(self, model: Any, batch: Batch) -> Tensor:
        """Calls the model. In half precision, only this method runs under autocast."""
        return model(batch)

    def outputs(self, model: Any, output: Tensor, targets: Tensor) -> Outputs:
        """`output` is the result of `run`. By default the logits are the root."""
        logits = to_logits(output, len(targets), self.schema)
        return Outputs(logits, logits)

    @abstractmethod
    def gradient(self, inputs: LossInputs) -> np.ndarray:
        """The gradient of the weighted sum of the rows' losses, in the shape of the root."""

    def retrieval(self, root: Callable[[], np.ndarray]) -> Retrieval | None:
        """None unless the model retrieves items. `root` is a function, since it may cost a forward pass."""
        return None

    def weights(self, rows: Rows) -> np.ndarray:
        """[rows, labels]: the row's weight times the label's, and 0 where the label is unknown."""
        weights = ~np.isnan(rows.labels) * self._label_weights
        return weights if rows.weights is None else weights * rows.weights[:, None]
