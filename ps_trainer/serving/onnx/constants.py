"""Stores a graph's constants: in the model itself, or in a file beside it if they are too large for that."""

import re
import uuid

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ps_trainer.serving.onnx.graph import Graph
from ps_trainer.store.output import Output

TABLES_FILE = re.compile(r"tables-[0-9a-f]{32}\.bin")
_MOST_INLINE_BYTES = 1 << 30  # protobuf ends at 2 GB, and loading it takes twice its size in memory
_LEAST_EXTERNAL_BYTES = 1024  # ONNX Runtime needs the shapes and axes among the constants in the model itself
_ALIGNMENT = 1 << 16  # lets the runtime map an array into memory on any system
_WRITTEN_AT_ONCE = 1 << 24


def add_constants(model: onnx.ModelProto, graph: Graph, folder: Output) -> str | None:
    """Returns the name of the file that it wrote, if any.

    The name is new each time, so that no model is ever loaded with another's tables.
    """
    used = {name for node in graph.nodes for name in node.input}
    arrays = {name: array for name, array in graph.arrays.items() if name in used}
    is_large = model.ByteSize() + sum(each.nbytes for each in arrays.values()) > _MOST_INLINE_BYTES
    external = {
        name: each for name, each in arrays.items() if is_large and each.nbytes > _LEAST_EXTERNAL_BYTES
    }
    for name, array in arrays.items():
        if name not in external:
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    if not external:
        return None
    location, offset = f"tables-{uuid.uuid4().hex}.bin", 0
    with folder.open_write(location) as file:
        for name, array in external.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in ("location", location), ("offset", offset), ("length", array.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            content = array.ravel().view(np.uint8)
            for start in range(0, len(content), _WRITTEN_AT_ONCE):
                file.write(content[start : start + _WRITTEN_AT_ONCE].tobytes())
            file.write(bytes(gap := -array.nbytes % _ALIGNMENT))
            offset += array.nbytes + gap
    return location
