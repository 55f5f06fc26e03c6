"""A model as a torch.export program that runs without the model's code.

torch's own archive holds pickles and a copy of the weights. Here the graph is kept alone, in torch's
JSON schema, and takes the weights as inputs, so one trace serves a whole run. The exporter takes
seconds to import, so only the functions that need it do.
"""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Forward = Callable[[Tensor, Tensor, Tensor], Tensor]  # from dense, embeddings and lengths to logits


class Program(NamedTuple):
    graph: bytes  # JSON
    constants: bytes  # safetensors: the tensors that the model uses and its state_dict does not hold


class OnTensors(nn.Module):
    """A model that takes a batch's three tensors."""

    def __init__(self, model: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.model = model
        self.schema = schema

    def forward(self, dense: Tensor, embeddings: Tensor, lengths: Tensor) -> Tensor:
        return self.model(Batch(self.schema, dense, embeddings, lengths))


def trace(model: nn.Module, schema: Schema) -> Program:
    """Raises if the model cannot be exported for any number of rows, or if its program scores otherwise."""
    from torch._export.serde.serialize import serialize

    was_training = model.training
    wrapped = OnTensors(model, schema).eval()
    try:
        rows = {0: torch.export.Dim("rows", min=1)}
        with redirect_stderr(io.StringIO()):  # where torch prints the graph when it gives up
            exported = torch.export.export(wrapped, _sample(schema, 7), dynamic_shapes=[rows] * 3)
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)  # paths and lines of source
        graph = serialize(
            exported, serialize_state_dict=False, serialize_constants=False, serialize_example_inputs=False
        ).exported_program
        constants = {
            name: torch.as_tensor(value).contiguous().clone() for name, value in exported.constants.items()
        }
        program = Program(graph, safetensors.torch.save(constants))
        _compare(bind(program, model.state_dict()), wrapped, schema)
    finally:
        model.train(was_training)
    return program


def bind(program: Program, state_dict: Mapping[str, Tensor]) -> Forward:
    """The program with these weights. The graph is parsed only the first time."""
    exported = _parse(program.graph)
    known = {f"model.{name}": tensor for name, tensor in state_dict.items()}
    known |= safetensors.torch.load(program.constants)
    weights = [known[spec.target] for spec in exported.graph_signature.input_specs if spec.target]
    return lambda *inputs: exported.graph_module(*weights, *inputs)[-1]


@lru_cache(maxsize=4)
def _parse(graph: bytes) -> "ExportedProgram":
    from torch._export.serde.serialize import SerializedArtifact, deserialize

    return deserialize(SerializedArtifact(graph, b"", b"", b""))


def _compare(forward: Forward, model: OnTensors, schema: Schema) -> None:
    # A trace takes a branch on the number of rows, or a value from outside of torch, for a constant.
    for rows in (1, 2, 33):
        with torch.no_grad():
            found, expected = forward(*_sample(schema, rows)), model(*_sample(schema, rows))
        if not torch.allclose(found.flatten(), expected.flatten(), rtol=1e-5, atol=1e-6, equal_nan=True):
            raise ValueError(f"its program gives other scores than the model, for {rows} rows")


def _sample(schema: Schema, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(rows)
    dense = torch.rand(rows, schema.dense_size, generator=generator)
    embeddings = torch.rand(rows, schema.width, generator=generator) - 0.5
    longest = torch.tensor(list(schema.sequences.values()), dtype=torch.int32)
    return dense, embeddings, torch.arange(1, rows + 1, dtype=torch.int32).unsqueeze(1) % (longest + 1)
