"""The parts of the graph that restate a formula, beside the formula."""

import numpy as np
import onnxruntime
import pytest
import xxhash
from onnx import helper

from ps_trainer.models.scores import to_scores
from ps_trainer.serving.onnx import tables
from ps_trainer.serving.onnx.constants import add_constants
from ps_trainer.serving.onnx.graph import Graph
from ps_trainer.serving.onnx.hashes import xxh64
from ps_trainer.serving.onnx.scores import scores_of


def evaluate(graph, value):
    outputs = [helper.make_empty_tensor_value_info(value)]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "part", [], outputs),
        opset_imports=[helper.make_opsetid("", 18)],
        ir_version=10,
    )
    add_constants(model, graph, folder=None)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize("parts", [2, 3, 4, 5, 8, 11])
def test_a_cross_is_the_xxh64_of_its_parts(parts):
    graph, ids = Graph(), np.random.default_rng(0).integers(0, 2**64, (20, parts), np.uint64)
    found = evaluate(graph, xxh64(graph, [graph.constant(each) for each in ids.T]))
    assert found.tolist() == [xxhash.xxh64_intdigest(each.tobytes()) for each in ids]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scores_keep_the_order_of_large_logits_as_the_predictors_do(dtype):
    sizes = np.geomspace(1e-3, 1e30, 300, dtype=np.float32)
    graph, logits = Graph(), np.concatenate([-sizes, sizes])[:, None].repeat(2, axis=1)
    found = evaluate(graph, scores_of(graph, graph.constant(logits), (False, True), dtype))
    expected = to_scores(logits, (False, True), dtype)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("step", [1, 2**32, 2**47])
@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 100_000])
def test_each_key_gets_a_slot_of_its_own(count, step):
    buckets, slots = tables.sizes_for(count)
    places = tables.displace(np.arange(count, dtype=np.uint64) * step, np.zeros(buckets, np.uint64), slots)
    assert len(np.unique(places)) == count and ((places >= 0) & (places < slots)).all()
