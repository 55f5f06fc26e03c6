"""Turns a model's output into logits and scores, in the same way for training and for serving."""

import numpy as np
from torch import Tensor

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Schema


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


def to_scores(logits: np.ndarray, regressions: tuple[bool, ...]) -> np.ndarray:
    """Applies the sigmoid, except to the labels that are regressions."""
    if any(regressions):
        return np.ascontiguousarray(np.where(regressions, logits, sigmoid(logits)))
    return np.ascontiguousarray(sigmoid(logits))


@np.errstate(over="ignore")
def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logits))
