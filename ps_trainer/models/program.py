"""A model as a torch.export program that runs without the model's code.

torch's own archive holds pickles and a copy of the weights. Here the graph is kept alone, in torch's
JSON schema, and takes the weights as inputs, so one trace serves a whole run. The exporter takes
seconds to import, so it is imported inside the functions that need it.
"""

import io
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Batch, Schema

Forward = Callable[..., Tensor]  # takes dense, embeddings, lengths and stats (if any), and returns logits

# Tracing silently freezes a branch on the number of rows, and any value from outside of torch.
TRIED_ROWS = (1, 2, 33)

_parsed: dict[bytes, tuple[nn.Module, list[str]]] = {}
_parsing = threading.Lock()  # torch's parser keeps global state


class Program(NamedTuple):
    graph: bytes  # JSON
    constants: bytes  # safetensors: the tensors that the model uses and its state_dict does not hold


class OnTensors(nn.Module):
    """Wraps a model so that it takes plain tensors and not a `Batch`, as torch.export requires."""

    def __init__(self, model: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.model = model
        self.schema = schema

    def forward(
        self, dense: Tensor, embeddings: Tensor, lengths: Tensor, stats: Tensor | None = None
    ) -> Tensor:
        if stats is None:  # the stored program of a job without stats has three inputs
            stats = dense.new_zeros(dense.shape[0], 0)
        return self.model(Batch(self.schema, dense, embeddings, lengths, stats, self.schema.scoring_phase))


def trace(model: nn.Module, schema: Schema) -> Program:
    """Raises if the model cannot be exported for any number of rows, or if its program's scores differ."""
    from torch._export.serde.serialize import serialize

    was_training = model.training
    wrapped = OnTensors(model, schema).eval()
    try:
        exported = exported_program(wrapped, schema)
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


def exported_program(module: nn.Module, schema: Schema) -> "torch.export.ExportedProgram":
    """For any number of rows. The module takes the tensors of a batch."""
    rows, sample = {0: torch.export.Dim("rows", min=1)}, sample_inputs(schema, 7)
    with redirect_stderr(io.StringIO()):  # where torch prints the graph when it gives up
        return torch.export.export(module, sample, dynamic_shapes=[rows] * len(sample))


def bind(program: Program, state_dict: Mapping[str, Tensor]) -> Forward:
    """The program with these weights. The graph is parsed only the first time."""
    weights = {f"model.{name}": tensor for name, tensor in state_dict.items()}
    constants = safetensors.torch.load(program.constants)
    with _parsing:
        if program.graph not in _parsed:
            _parsed[program.graph] = _parse(program.graph, weights, constants)
        graph, names = _parsed[program.graph]
    fixed = [constants[name] if name in constants else weights[name] for name in names]
    return lambda *inputs: graph(*fixed, *inputs)[-1]


def _parse(
    graph: bytes, weights: dict[str, Tensor], constants: dict[str, Tensor]
) -> tuple[nn.Module, list[str]]:
    """The graph as a function, and the names of the tensors that it takes before those of the batch."""
    from torch._export.serde.serialize import SerializedArtifact, deserialize

    # torch checks that each tensor is there, and that those of parameters have that type.
    parameters = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in weights.items()}
    artifact: Any = graph, parameters, constants, b""
    exported = deserialize(SerializedArtifact(*artifact))
    names = [spec.target for spec in exported.graph_signature.input_specs if spec.target]
    return exported.graph_module, names


def _compare(forward: Forward, model: OnTensors, schema: Schema) -> None:
    for rows in TRIED_ROWS:
        with torch.no_grad():
            found, expected = forward(*sample_inputs(schema, rows)), model(*sample_inputs(schema, rows))
        if not torch.allclose(found.flatten(), expected.flatten(), rtol=1e-5, atol=1e-6, equal_nan=True):
            raise ValueError(f"its program gives other scores than the model, for {rows} rows")


def sample_inputs(schema: Schema, rows: int) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(rows)
    dense = torch.rand(rows, schema.dense_size, generator=generator)
    embeddings = torch.rand(rows, schema.width, generator=generator) - 0.5
    longest = torch.tensor(list(schema.sequences.values()), dtype=torch.int32)
    lengths = torch.arange(1, rows + 1, dtype=torch.int32).unsqueeze(1) % (longest + 1)
    stats = [torch.rand(rows, schema.stats_size, generator=generator)] if schema.stats_size else []
    return dense, embeddings, lengths, *stats
