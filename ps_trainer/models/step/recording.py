"""Records the operators that torch runs, as calls that repeat them in the same memory.

Since every tensor keeps its address, a view needs no call at all, and nothing is allocated again.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
RecordedOp = Callable[[], object]

_LARGE_PRODUCT = 2_000_000  # multiplications
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = (aten.clone.default, aten._to_copy.default)


class Unrepeatable(Exception):
    """The code does something that a recording cannot repeat. The message says what."""


def record(function: Callable[[], Any]) -> tuple[Any, list[RecordedOp]]:
    """Returns the function's result, and the calls that recompute it in place from the same inputs."""
    with _Recorder() as recorder:
        return function(), recorder.calls


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[RecordedOp] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip dynamo, torch would import it, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _DEPENDS_ON_VALUES.intersection(op.tags) and not _indexes_by_number(op, args):
            raise Unrepeatable(f"branches on a tensor's values, or has a shape that follows from them ({op})")
        if op is aten.lift_fresh.default:  # a new constant, which later operators may change in place
            op = aten.clone.default
        # A tensor's shape may be changed in place later, so the call gets aliases that keep the present one.
        own_args, own_kwargs = tree_map_only(Tensor, _alias, (args, kwargs or {}))
        result = op(*args, **kwargs or {})
        if torch.Tag.inplace_view in op.tags or op.name().startswith("aten::empty"):
            return result
        outputs = [_alias(each) if isinstance(each, Tensor) else each for each in tree_leaves(result)]
        if not op.is_view and op is not aten._unsafe_view.default:
            self.calls.append(_call(op, own_args, own_kwargs, outputs))
        return result


def _indexes_by_number(op: OpOverload, args: Any) -> bool:
    """torch marks all indexing as depending on values, but only indexing by a mask does."""
    return op is aten.index.Tensor and all(each is None or each.dtype == torch.int64 for each in args[1])


def _alias(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise Unrepeatable("uses sparse tensors")
    return tensor.detach()


def _call(op: OpOverload, args: Any, kwargs: dict[str, Any], outputs: list[Any]) -> RecordedOp:
    if op in _COPIES:
        return partial(outputs[0].copy_, args[0])
    if op in (aten.mm.default, aten.addmm.default) and not kwargs and _suits_numpy(*args[-2:]):
        return _numpy_product(outputs[0], *args[::-1])
    if op._schema.is_mutable and all(each.alias_info for each in op._schema.returns):
        return partial(op._op, *args, **kwargs)
    if (form := _out_form(op)) and all(isinstance(each, Tensor) for each in outputs):
        names = [each.name for each in form._schema.arguments if each.is_out]
        return partial(form._op, *args, **kwargs, **dict(zip(names, outputs, strict=True)))

    def compute_and_copy() -> None:
        for output, value in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
            if isinstance(output, Tensor):
                output.copy_(value)

    return compute_and_copy


@cache
def _out_form(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and writes into given tensors."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    if any(str(each.type) != "Tensor" for each in op._schema.returns):
        return None
    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((form for form in forms if form is not op and inputs(form) == inputs(op)), None)


def _suits_numpy(left: Tensor, right: Tensor) -> bool:
    """NumPy's BLAS uses AVX-512 on any processor that has it, and torch's is slower on those of AMD."""
    is_plain = all(each.dtype == torch.float32 and min(each.stride()) == 1 for each in (left, right))
    return is_plain and left.numel() * right.shape[1] >= _LARGE_PRODUCT and torch.get_num_threads() == 1


def _numpy_product(output: Tensor, right: Tensor, left: Tensor, added: Tensor | None = None) -> RecordedOp:
    multiply = partial(np.matmul, left.numpy(), right.numpy(), output.numpy())
    return multiply if added is None else lambda: (multiply(), output.add_(added))
