"""The part of the graph that does what `to_scores` does, whose sigmoid keeps the order of large logits."""

import numpy as np

from ps_trainer import sigmoid
from ps_trainer.serving.onnx.graph import Graph, Value


def scores_of(graph: Graph, logits: Value, regressions: tuple[bool, ...], dtype: type[np.floating]) -> Value:
    (low, high), logits = sigmoid.KNEES[dtype().itemsize], graph.cast(logits, np.float64)
    scores = graph.Reciprocal(graph.Add(1.0, graph.Exp(graph.Neg(logits))))
    below = graph.Mul(sigmoid.plain(low), graph.Pow(graph.Div(low, logits), 2.0))
    scores = graph.Where(graph.Less(logits, low), below, scores)
    ratio = graph.Div(logits, high)
    if dtype is np.float32:
        left = graph.Reciprocal(ratio)
    else:
        left = graph.Max(graph.Sub(1.0, graph.Div(graph.Log(ratio), float(sigmoid.SPAN))), 0.0)
    above = graph.Sub(1.0, graph.Mul(sigmoid.plain(-high), left))
    scores = graph.Where(graph.Greater(logits, high), above, scores)
    return graph.cast(graph.Where(regressions, logits, scores), dtype)
