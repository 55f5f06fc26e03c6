"""Translations of the torch operators that its exporter lacks, or translates with other results."""

import math
from typing import Any

import onnx
import torch
from onnxscript import opset18

op: Any = opset18  # its type hints refuse its own constants
OPSET = op.version


def _copysign(size: Any, sign: Any) -> Any:
    is_negative = op.Less(sign, op.CastLike(op.Constant(value_int=0), sign))
    return op.Where(is_negative, op.Neg(op.Abs(size)), op.Abs(size))


def _log1p(value: Any) -> Any:
    """The logarithm of the rounded sum, corrected for the rounding. The exporter's loses small values."""
    one = op.CastLike(op.Constant(value_int=1), value)
    added = op.Sub(total := op.Add(one, value), one)
    corrected = op.Mul(op.Log(total), op.Div(value, added))
    return op.Where(op.Equal(total, one), value, op.Where(op.Equal(added, value), op.Log(total), corrected))


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may attend to nothing, as with an empty history, gives zeros as it does in torch."""

    def number(constant: float) -> Any:
        return op.CastLike(op.Constant(value_float=constant), query)

    if enable_gqa:
        raise ValueError("attention with enable_gqa has no translation; repeat the keys' heads instead")
    *others, length, width = range(len(key.shape))
    scores = op.MatMul(query, op.Transpose(key, perm=[*others, width, length]))
    scores = op.Mul(scores, number(query.shape[-1] ** -0.5 if scale is None else scale))
    if is_causal:
        ones = op.Expand(number(1.0), op.Shape(scores))
        scores = op.Where(op.Equal(op.Trilu(ones, upper=0), ones), scores, number(-math.inf))
    if attn_mask is not None and attn_mask.dtype == onnx.TensorProto.BOOL:
        scores = op.Where(attn_mask, scores, number(-math.inf))
    elif attn_mask is not None:
        scores = op.Add(scores, attn_mask)
    weights = op.Where(op.Equal(scores, number(-math.inf)), number(0.0), op.Softmax(scores, axis=-1))
    return op.MatMul(weights, value)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.copysign.Tensor: _copysign,
    torch.ops.aten.log1p.default: _log1p,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
}
