"""`export --onnx`: puts the parts of the graph together, and writes the files."""

import json
from collections.abc import Collection, Iterable

import numpy as np
from onnx import compose, helper, numpy_helper

from ps_trainer.models import gates
from ps_trainer.models.contract import Schema
from ps_trainer.models.scores import score_type
from ps_trainer.serving.model import LoadedDump
from ps_trainer.serving.onnx.constants import TABLES_FILE, add_constants
from ps_trainer.serving.onnx.features import dense_values, sparse_cells
from ps_trainer.serving.onnx.graph import OWN_PREFIX, Graph, Value
from ps_trainer.serving.onnx.inputs import Interface
from ps_trainer.serving.onnx.net import convert_net
from ps_trainer.serving.onnx.pooling import Pooling
from ps_trainer.serving.onnx.scores import scores_of
from ps_trainer.serving.onnx.tables import GraphTables
from ps_trainer.store.output import Output

MODEL, INPUTS = "model.onnx", "inputs.json"


def export_onnx(dump: LoadedDump, folder: Output, lists: Collection[str] = ()) -> list[str]:
    """Returns the files' names. The model is replaced last and atomically, when its tables are whole."""
    spec, name = dump.manifest.spec, str(dump.manifest.pass_)
    interface, graph = Interface(spec, lists), Graph()
    net = compose.add_prefix(convert_net(dump), f"{OWN_PREFIX}net/", rename_functions=False)
    for value, port in zip(_net_inputs(graph, dump, interface), net.graph.input, strict=False):
        graph.nodes.append(helper.make_node("Identity", [value], [port.name]))
    graph.nodes += net.graph.node
    scores = scores_of(graph, net.graph.output[0].name, spec.data.regressions, score_type(spec))
    scores = scores if len(interface.output.shape) > 1 else graph.Squeeze(scores, [1])
    graph.nodes.append(helper.make_node("Identity", [scores], [interface.output.name]))

    inputs, output = [each.declaration() for each in interface.inputs], interface.output.declaration()
    model = helper.make_model(
        helper.make_graph(graph.nodes, name, inputs, [output], net.graph.initializer),
        opset_imports=net.opset_import,
        ir_version=net.ir_version,
        functions=net.functions,
        producer_name="ps-trainer",
    )
    description = json.dumps(interface.description(name), indent=2) + "\n"
    helper.set_model_props(model, {INPUTS: description})
    tables = add_constants(model, graph, folder)
    folder.write(INPUTS, description.encode())
    folder.write(MODEL, model.SerializeToString())
    for stale in set(filter(TABLES_FILE.fullmatch, folder.list())) - {tables}:
        folder.remove(stale)
    return [MODEL, *filter(None, [tables]), INPUTS]


def _net_inputs(graph: Graph, dump: LoadedDump, interface: Interface) -> list[Value]:
    """The dense values, the embeddings, the lengths and the stats."""
    spec = dump.manifest.spec

    def joined(parts: Iterable[Value], dtype: type[np.generic] = np.float32) -> Value:
        if parts := list(parts):
            return graph.Concat(*parts, axis=1)
        shape = graph.Concat(graph.Shape(interface.inputs[0].name, end=1), [0], axis=0)
        return graph.ConstantOfShape(shape, value=numpy_helper.from_array(np.zeros(1, dtype)))

    dense = dense_values(graph, interface) if spec.data.dense else joined([])
    if not spec.data.sparse:
        return [dense, joined([]), joined([], np.int32)]
    pooling = Pooling(graph, spec, GraphTables(graph, dump), sparse_cells(graph, interface))
    embeddings = joined(pooling.embeddings())
    if (factors := gates.stored_factors(dump.weights, Schema.of(spec))) is not None:
        embeddings = graph.Mul(embeddings, factors)
    return [dense, embeddings, joined(pooling.lengths(), np.int32), joined(pooling.stats())]
