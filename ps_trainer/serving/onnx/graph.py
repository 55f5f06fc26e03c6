"""Builds an ONNX graph node by node."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper

Value = str  # the name of a tensor in the graph
OWN_PREFIX = "/"  # begins the name of every tensor but the inputs and the output


class Graph:
    """Each ONNX operator is a method, as in `graph.Concat(a, b, axis=1)`, and returns the node's output.

    An argument that is no `Value` becomes a constant, of the type that NumPy gives it.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.arrays: dict[Value, np.ndarray] = {}
        self._names: Iterator[Value] = (f"{OWN_PREFIX}{number}" for number in count())

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return partial(self._add, operator)

    def constant(self, array: Any) -> Value:
        """The array is not copied."""
        self.arrays[name := next(self._names)] = np.asarray(array)
        return name

    def cast(self, value: Value, dtype: type[np.generic]) -> Value:
        return self.Cast(value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _add(self, operator: str, *arguments: Any, **attributes: Any) -> Value:
        inputs = [each if isinstance(each, Value) else self.constant(each) for each in arguments]
        self.nodes.append(helper.make_node(operator, inputs, [output := next(self._names)], **attributes))
        return output


def signed(id_: int) -> int:
    """The int64 with the bits of an id."""
    return int(np.uint64(id_).view(np.int64))
