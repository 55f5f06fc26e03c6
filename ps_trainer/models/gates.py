"""Lets a feature that is added to a trained model come in gradually.

A feature whose table already holds trained vectors would move the scores of any model that adds or
multiplies embeddings. Its embeddings are therefore multiplied by a gate, which starts at zero and is learned.
That happens before the model is called, so it holds for any model, and costs nothing without such a feature.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Schema

NAME = "feature_gates"  # of the submodule
OPENING, IS_GATED = f"{NAME}.opening", f"{NAME}.is_gated"

_SPEED = 10  # a gate is so many times its parameter, so that it can open within a hundred steps


class FeatureGates(nn.Module):
    is_gated: Tensor  # by sparse feature

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.opening = nn.Parameter(torch.zeros(len(schema.widths)))
        self.register_buffer("is_gated", torch.zeros(len(schema.widths), dtype=torch.bool))
        self._widths = schema.widths

    def factors(self) -> np.ndarray | None:
        return _factors(self.opening.numpy(force=True), self.is_gated.numpy(force=True), self._widths)

    def gradient(self, embeddings: np.ndarray, of_gated: np.ndarray) -> Tensor:
        """That of `opening`, from the embeddings before the gates and the gradient of those after them."""
        by_column = np.einsum("rc,rc->c", embeddings, of_gated)
        by_feature = np.add.reduceat(by_column, np.cumsum([0, *self._widths[:-1]]))
        return torch.from_numpy(by_feature).to(self.opening) * self.is_gated * _SPEED


def stored_factors(state_dict: Mapping[str, np.ndarray], schema: Schema) -> np.ndarray | None:
    return _factors(state_dict[OPENING], state_dict[IS_GATED], schema.widths)


def gated(embeddings: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
    return embeddings if factors is None else embeddings * factors


def _factors(opening: np.ndarray, is_gated: np.ndarray, widths: list[int]) -> np.ndarray | None:
    """The factor on each column of the embeddings, or None if no feature has a gate."""
    return np.where(is_gated, _SPEED * opening, np.float32(1)).repeat(widths) if is_gated.any() else None
