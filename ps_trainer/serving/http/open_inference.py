"""The bodies of the Open Inference Protocol, which KServe and Triton speak under `/v2`."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.formats.sizes import running_total
from ps_trainer.data.requests import Request, RequestReader
from ps_trainer.errors import UserError
from ps_trainer.kernels import kernel
from ps_trainer.serving.http.limits import MAX_VALUES, check_json, check_rows, check_size
from ps_trainer.serving.model import ServedModel

JSON_LENGTH = "Inference-Header-Content-Length"  # the length of the JSON before the binary tensors
VERSION = "1"  # the only version; a reply's parameters name the dump
_OUTPUT = "score"
_TYPES = {"BOOL": "?", "BYTES": "O"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in (("INT", "i"), ("UINT", "u"), ("FP", "f"))
    for size in (1, 2, 4, 8)
    if (name, size) != ("FP", 1)
}

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
_Scalar = bool | int | float | str | None


class _Parameters(msgspec.Struct):
    """The parameters of a request, an input or an output. Clients add others, which are ignored."""

    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    context: str | None = None


class _InputTensor(msgspec.Struct):
    name: str
    shape: Annotated[list[_Size], msgspec.Meta(min_length=1, max_length=8)]
    datatype: str
    parameters: _Parameters | None = None
    data: Any = None


class _OutputTensor(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _InferenceBody(msgspec.Struct):
    inputs: list[_InputTensor]
    id: str | None = None
    parameters: _Parameters | None = None
    outputs: list[_OutputTensor] | None = None


class Inference:
    """One call of `/infer`: its inputs, and the format of its reply."""

    def __init__(self, body: bytes, json_length: str | None) -> None:
        self._body, self._json_length = body, json_length
        self._id: str | None = None
        self._wants_binary = False

    def read_request(self, reader: RequestReader) -> Request:
        given, binary = self._parse()
        parameters = given.parameters or _Parameters()
        self._id, self._wants_binary = given.id, bool(parameters.binary_data_output)
        for output in given.outputs or ():
            if output.name != _OUTPUT:
                raise UserError(f'there is no output "{output.name:.60}"; the only one is "{_OUTPUT}"')
            if output.parameters and output.parameters.binary_data is not None:
                self._wants_binary = output.parameters.binary_data
        check_rows(max((tensor.shape[0] for tensor in given.inputs), default=0), reader.row_width)
        # An empty list counts as a value, as it does in JSON.
        sizes = (math.prod(size or 1 for size in tensor.shape) for tensor in given.inputs)
        check_size(sum(sizes), MAX_VALUES, "values")
        columns: dict[str, Any] = {}
        for tensor in given.inputs:
            if tensor.name in columns:
                raise _wrong(tensor, "is given twice")
            if tensor.datatype not in _TYPES:
                raise _wrong(tensor, f"must have one of the datatypes {', '.join(_TYPES)}")
            size = tensor.parameters.binary_data_size if tensor.parameters else None
            if size is None:
                columns[tensor.name] = _from_json(tensor)
            else:
                columns[tensor.name], binary = _from_binary(tensor, binary[:size]), binary[size:]
            if tensor.datatype == "BYTES" and len(tensor.shape) > 1 and _is_sequence(tensor, reader.columns):
                columns[tensor.name] = _without_padding(columns[tensor.name])
        if len(binary):
            raise UserError(f"the body has {len(binary):,} bytes that no input's binary_data_size claims")
        context = {}
        for name in filter(None, map(str.strip, (parameters.context or "").split(","))):
            if len(values := columns.pop(name, ())) != 1:
                raise UserError(f'context: column "{name:.60}" must be an input of one row')
            context[name] = (values.to_pylist() if isinstance(values, pa.Array) else values)[0]
        return reader.read(columns, context, limited=True)

    def write_reply(self, model: str, scores: np.ndarray, dump: str) -> tuple[dict[str, Any], bytes]:
        """The JSON, and the binary tensor that follows it, which may be empty."""
        binary = scores.astype(f"<f{scores.itemsize}").tobytes() if self._wants_binary else b""
        output: dict[str, Any] = {"name": _OUTPUT, "datatype": _datatype(scores.dtype), "shape": scores.shape}
        output |= (
            {"parameters": {"binary_data_size": len(binary)}} if binary else {"data": scores.ravel().tolist()}
        )
        reply = {"model_name": model, "model_version": VERSION, "id": self._id or ""}
        return reply | {"parameters": {"dump": dump}, "outputs": [output]}, binary

    def _parse(self) -> tuple[_InferenceBody, np.ndarray]:
        length = self._json_length or str(len(self._body))
        if not (length.isdecimal() and len(length) < 10 and int(length) <= len(self._body)):
            raise UserError(f"{JSON_LENGTH} must be the number of bytes of the body's JSON")
        check_json(text := self._body[: int(length)])
        try:
            # Clients write NaN, which pydantic's parser takes and msgspec's does not.
            given = msgspec.convert(from_json(text), _InferenceBody)
        except (ValueError, msgspec.ValidationError) as error:
            raise UserError(f"the body is not an inference request: {error!s:.200}") from None
        return given, np.frombuffer(self._body, np.uint8)[len(text) :]


def describe(name: str, model: ServedModel) -> dict[str, Any]:
    """The model's metadata. An input may come in another datatype than the one that is named here."""
    columns, labels = model.requests.columns, model.spec.data.label_names
    inputs = [
        _metadata(column, "BYTES" if column in columns.id_names else "FP32", int(columns[column]["size"]))
        for column in columns.names
    ]
    about = {"name": name, "versions": [VERSION], "platform": "ps-trainer"}
    return about | {
        "inputs": inputs,
        "outputs": [_metadata(_OUTPUT, _datatype(model.score_type), len(labels))],
    }


def configuration(name: str, model: ServedModel) -> dict[str, Any]:
    """The same in the form of Triton's model configuration, which its clients and tools ask for."""

    def tensor(metadata: dict[str, Any]) -> dict[str, Any]:
        data_type = "TYPE_" + metadata["datatype"].replace("BYTES", "STRING")
        return {"name": metadata["name"], "data_type": data_type, "dims": metadata["shape"]}

    about, added = describe(name, model), model.spec.data.added
    return {
        "name": name,
        "platform": about["platform"],
        "backend": about["platform"],
        "max_batch_size": 0,  # in Triton's terms: the shapes include the rows
        "input": [tensor(each) | {"optional": each["name"] in added} for each in about["inputs"]],
        "output": list(map(tensor, about["outputs"])),
    }


def warm_up() -> None:
    """Loads or compiles the kernels that read bodies, so that no request waits for that."""
    check_json(b"{}")
    _from_binary(_InputTensor("", [0], "BYTES"), np.frombuffer(b"", np.uint8))


def _datatype(dtype: Any) -> str:
    return f"FP{8 * np.dtype(dtype).itemsize}"


def _metadata(name: str, datatype: str, size: int) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, size] if size > 1 else [-1]}


def _from_json(tensor: _InputTensor) -> list[Any]:
    """The protocol allows the data flat, or nested as the shape says."""
    try:
        data = msgspec.convert(tensor.data, list[_Scalar | list[_Scalar]])
    except msgspec.ValidationError as error:
        raise _wrong(tensor, f"needs as its data a list of values, or of lists of them: {error}") from None
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    if list in map(type, data):
        if len(data) == rows:
            return data
    elif len(data) == rows * width:
        return data if width == 1 else [data[row * width : (row + 1) * width] for row in range(rows)]
    raise _wrong(tensor, f"has {len(data):,} items of data, which does not fit its shape {tensor.shape}")


def _from_binary(tensor: _InputTensor, binary: np.ndarray) -> Any:
    rows, count = tensor.shape[0], math.prod(tensor.shape)
    if tensor.datatype == "BYTES":
        offsets, content = np.zeros(count + 1, np.int32), np.empty(len(binary), np.uint8)
        if _unpack_texts(binary, offsets, content):
            texts = pa.Array.from_buffers(pa.binary(), count, [None, *map(pa.py_buffer, (offsets, content))])
            starts = np.arange(rows + 1, dtype=np.int32) * (count // max(rows, 1))
            return texts if count == rows else pa.ListArray.from_arrays(starts, texts)
    elif len(binary) == count * np.dtype(_TYPES[tensor.datatype]).itemsize:
        numbers = binary.copy().view(_TYPES[tensor.datatype])  # the copy is aligned
        if count == rows:
            return numbers
        return numbers.reshape(rows, -1) if count else [None] * rows
    raise _wrong(
        tensor, f"has {len(binary):,} bytes, which are not {tensor.datatype} of shape {tensor.shape}"
    )


def _is_sequence(tensor: _InputTensor, columns: Columns) -> bool:
    sequences = np.flatnonzero(columns.table["keeps_gaps"])
    return any(loosely(columns.names[at]) == loosely(tensor.name) for at in sequences)


def _without_padding(rows: list[Any] | pa.Array) -> list[Any] | pa.Array:
    """Removes the empty texts that fill shorter lists. A sequence would keep them as missing items."""
    if isinstance(rows, list):
        return [[item for item in row if item != ""] if isinstance(row, list) else row for row in rows]
    if not isinstance(rows, pa.ListArray):
        return rows
    is_item = pc.binary_length(rows.values).to_numpy() > 0
    starts = running_total(is_item)[rows.offsets.to_numpy()]
    return pa.ListArray.from_arrays(starts.astype(np.int32), rows.values.filter(is_item))


@kernel
def _unpack_texts(binary: np.ndarray, offsets: np.ndarray, content: np.ndarray) -> bool:
    """Each text comes after its length, of four bytes. Returns whether they fill `binary` exactly."""
    at = 0
    for index in range(len(offsets) - 1):
        if at + 4 > len(binary):
            return False
        size = 0
        for place in range(4):
            size += binary[at + place] * (1 << 8 * place)
        at += 4 + size
        if at > len(binary):
            return False
        for place in range(size):
            content[offsets[index] + place] = binary[at - size + place]
        offsets[index + 1] = offsets[index] + size
    return at == len(binary)


def _wrong(tensor: _InputTensor, problem: str) -> UserError:
    return UserError(f'column "{tensor.name:.60}" {problem}')
