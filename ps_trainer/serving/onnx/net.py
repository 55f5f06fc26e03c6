"""Converts a dump's dense net to ONNX, and checks that ONNX Runtime gives what torch gives."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import numpy as np
import onnx
import onnxruntime
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from ps_trainer.errors import UserError
from ps_trainer.models.contract import Schema
from ps_trainer.models.program import TRIED_ROWS, Forward, exported_program, sample_inputs
from ps_trainer.serving.model import LoadedDump
from ps_trainer.serving.onnx.operators import OPSET, TRANSLATIONS
from ps_trainer.store.models import first_line, load_forward

_TOLERANCE = 1e-4  # relative to the largest logit; it allows for rounding, and not for another computation


class _Logits(nn.Module):
    def __init__(self, net: Forward, labels: int) -> None:
        super().__init__()
        self.net, self.labels = net, labels

    def forward(
        self, dense: Tensor, embeddings: Tensor, lengths: Tensor, stats: Tensor | None = None
    ) -> Tensor:
        given = (each for each in (dense, embeddings, lengths, stats) if each is not None)
        inputs = map(torch.clone, given)  # a model may change them in place
        return self.net(*inputs).float().reshape(-1, self.labels)


def convert_net(dump: LoadedDump) -> onnx.ModelProto:
    """A model from the arrays of a batch to the logits [rows, labels]."""
    spec = dump.manifest.spec
    schema = Schema.of(spec)
    net = _Logits(load_forward(dump.files, spec, dump.weights), len(schema.labels))
    try:
        with _quiet():
            converted = torch.onnx.export(
                exported_program(net, schema),
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,  # its rewrites take a constant such as 1e-9 for 0
                verbose=False,
            )
            assert converted
            optimizer.fold_constants(converted.model)
            optimizer.remove_unused_nodes(converted.model)
        _compare(model := converted.model_proto, net, schema)
    except Exception as error:  # whatever the model's code, the exporter or the runtime raises
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise UserError(
            f"--onnx: ONNX cannot hold the model {spec.name} ({first_line(cause)}). Change that part of the "
            "model, or score with `serve` or `Predictor`"
        ) from None
    _strip_sources(model.graph)
    return model


def _compare(model: onnx.ModelProto, net: _Logits, schema: Schema) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for rows in TRIED_ROWS:
        inputs = sample_inputs(schema, rows)
        feed = {port.name: each.numpy() for port, each in zip(model.graph.input, inputs, strict=True)}
        with torch.no_grad():
            expected = net(*inputs).numpy()
        found, scale = session.run(None, feed)[0], np.nanmax(np.abs(expected), axis=0, initial=1)
        if found.shape != expected.shape or not np.allclose(found, expected, 0, _TOLERANCE * scale, True):
            raise ValueError(f"ONNX Runtime gives other scores than torch, for a batch of {rows}")


def _strip_sources(graph: onnx.GraphProto) -> None:
    """The exporter notes paths and lines of the model's code on each node."""
    for node in graph.node:
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_sources(attribute.g)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torch's own deprecations, and of each package that it could also convert."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
