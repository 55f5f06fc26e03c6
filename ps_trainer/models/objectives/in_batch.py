"""The objective of a two-tower model: a softmax in which the batch's other items are a query's negatives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ps_trainer.config import Config
from ps_trainer.errors import UserError
from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.objectives.base import LossInputs, Objective, Outputs, Retrieval
from ps_trainer.spec import ModelSpec


class InBatchSoftmax(Objective):
    """A row whose label is 1 is a query. The root is the two towers' vectors, side by side."""

    has_prior = False
    compares_rows = True

    def __init__(self, config: Config, model: Towers) -> None:
        super().__init__(config, model)
        self.item_feature = item_feature(self.schema, model.towers)

    @staticmethod
    def check(spec: ModelSpec) -> None:
        if [set(label.losses) for label in spec.data.labels] != [{"logloss"}]:
            raise UserError(
                f"model.name: {spec.name} has a loss of its own; give it one label, and no other loss"
            )

    def run(self, model: Towers, batch: Batch) -> Tensor:
        return torch.cat([model.embed(batch, tower) for tower in model.towers], dim=1)

    def outputs(self, model: Towers, output: Tensor, targets: Tensor) -> Outputs:
        vectors = output.float()
        return Outputs(torch.mul(*vectors.detach().chunk(2, dim=1)).sum(1, keepdim=True), vectors)

    def gradient(self, inputs: LossInputs) -> np.ndarray:
        """An item is a negative as often as it occurs, which alone would rank popular items too low.

        So its logit is lowered by the log of its show count (Yi et al., 2019). A query's own item may also
        be among its negatives: leaving it out there would rank popular items too high.
        """
        rows, shows, (queries, items) = inputs.rows, inputs.item_shows, np.hsplit(inputs.root, 2)
        is_query, item = rows.labels[:, 0] == 1, rows.id_numbers(self.item_feature)
        weights = np.ones(len(rows), np.float32) if rows.weights is None else rows.weights
        frequency = np.bincount(item)[item] + (0 if shows is None else shows)
        logits = queries @ items.T - np.log(frequency, dtype=np.float32)
        by_logit = np.exp(logits - logits.max(1, keepdims=True))
        by_logit /= by_logit.sum(1, keepdims=True)
        by_logit[np.diag_indices(len(rows))] -= 1
        by_logit *= (weights * is_query)[:, None]
        return np.hstack([by_logit @ items, by_logit.T @ queries])

    def retrieval(self, root: Callable[[], np.ndarray]) -> Retrieval:
        return Retrieval(root(), self.item_feature)


def item_feature(schema: Schema, towers: dict[str, list[str]]) -> int | None:
    """The index of the feature that identifies an item: the second tower's first sparse feature."""
    names, (_, of_item) = list(schema.sparse_dims), towers.values()
    return next((names.index(name) for name in of_item if name in names), None)
