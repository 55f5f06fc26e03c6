"""Turns a model's output into logits and scores, in the same way for training and for serving."""

import numpy as np
from torch import Tensor

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Schema
from ps_trainer.sigmoid import ordered_sigmoid
from ps_trainer.spec import ModelSpec


def to_logits(output: object, rows: int, schema: Schema) -> Tensor:
    """What a model returned, as float32 [rows, labels]."""
    shape = (rows, len(schema.labels))
    if isinstance(output, Tensor):
        if output.shape == shape:
            return output.float()
        if shape[1] == 1 and (output.shape == (rows,) or (rows == 1 and output.ndim == 0)):  # squeezed
            return output.float().reshape(shape)
    returned = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise UserError(
        f"model.name: forward returned {returned} for {rows} rows. It must return a tensor of shape "
        f"{list(shape)}: for each row, one logit for each of data.label ({', '.join(schema.labels)})"
    )


def score_type(spec: ModelSpec) -> type[np.floating]:
    """Float32 does for calibrated scores, whose logits are small. Any others need float64 to stay in order.

    Nothing bounds the logits of two towers, of a ranking loss, or of a user's own model.
    """
    may_be_large = (
        spec.name == "two_tower" or ":" in spec.name or any(each.is_graded for each in spec.data.labels)
    )
    return np.float64 if may_be_large and not all(spec.data.regressions) else np.float32


def to_scores(
    logits: np.ndarray, regressions: tuple[bool, ...], dtype: type[np.floating] = np.float32
) -> np.ndarray:
    """Applies the sigmoid, except to the labels that are regressions."""
    scores = ordered_sigmoid(logits, dtype)
    return np.ascontiguousarray(np.where(regressions, logits, scores) if any(regressions) else scores)


@np.errstate(over="ignore")
def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
