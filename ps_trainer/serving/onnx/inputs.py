"""The inputs that a caller gives to the graph, and `inputs.json`, which says how to make them from a row."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import xxhash
from onnx import ValueInfoProto, helper

from ps_trainer.data.features.columns import Columns, suggest
from ps_trainer.data.rows import NO_VALUE
from ps_trainer.errors import UserError
from ps_trainer.models.scores import score_type
from ps_trainer.serving.onnx.graph import OWN_PREFIX, signed
from ps_trainer.spec import FeatureSpec, ModelSpec, SparseSpec

SCORE, ROWS = "score", "rows"
# No text has either id, since text is stripped before it is hashed, and an empty one has no id.
MISSING_ID, FILLER_ID = signed(NO_VALUE), signed(xxhash.xxh64_intdigest(b" "))

_WEIGHTED_FORMATS = ("libsvm", "libffm")


class Port(NamedTuple):
    """An input or the output of the graph."""

    name: str
    dtype: str
    shape: list[int | str]
    meaning: dict[str, Any]

    def declaration(self) -> ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return helper.make_tensor_value_info(self.name, kind, self.shape)

    def description(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype, "shape": self.shape} | self.meaning


class Interface:
    """A cross has no input, but each of its parts has. The dicts are by the name of a feature or a part."""

    def __init__(self, spec: ModelSpec, lists: Collection[str]) -> None:
        """`lists` names what holds several ids in a row although the config does not say so."""
        self._data = data = spec.data
        self.columns = Columns(data, labelled=False)
        self.parts = parts = {part.name: part for feature in self.columns.parts for part in feature}
        of_ids = {name: part for name, part in parts.items() if not part.buckets}
        for name in lists:
            if name not in of_ids:
                raise UserError(f'--list: "{name}" is no input of ids; {suggest(name, list(of_ids))}')
        self._listed = {of_ids[name].column_name for name in lists}
        self._readers: dict[str, list[FeatureSpec]] = {}  # by column; its features share their rules
        for feature in *data.dense, *parts.values():
            self._readers.setdefault(feature.column_name, []).append(feature)

        self.inputs: list[Port] = []
        self._taken = {SCORE}
        self.dense = {each.name: self._add_numbers(each, each.size) for each in data.dense}
        self.sparse = {
            name: self._add_numbers(part, 1) if part.buckets else self._add_ids(part)
            for name, part in parts.items()
        }
        self.weights = {
            name: self._add_weights(self.sparse[name])
            for name in of_ids
            if self.sparse[name].meaning["weight_separator"] or data.format in _WEIGHTED_FORMATS
        }
        labels = data.label_names
        shape: list[int | str] = [ROWS, len(labels)] if len(labels) > 1 else [ROWS]
        self.output = Port(SCORE, score_type(spec).__name__, shape, {"labels": labels})

    def description(self, dump: str) -> dict[str, Any]:
        return {
            "dump": dump,
            "missing_id": MISSING_ID,
            "filler_id": FILLER_ID,
            "ids_by_value": self._data.ids_by_value,
            "missing_words": self._data.missing_words,
            "missing_by_value": self._data.missing_by_value,
            "inputs": [each.description() for each in self.inputs],
            "output": self.output.description(),
        }

    def _add_numbers(self, feature: FeatureSpec, size: int) -> Port:
        meaning = self._meaning("numbers", feature, "separator")
        return self._add(feature.name, "float32", [ROWS, size], meaning)

    def _add_ids(self, part: SparseSpec) -> Port:
        is_list = (
            part.column_name in self._listed
            or self._data.format == "libsvm"
            or any(
                isinstance(each, SparseSpec) and (each.is_list or each.padding or each.pooling == "mean")
                for each in self._readers[part.column_name]
            )
        )
        meaning = self._meaning("ids", part, "type", "separator", "weight_separator")
        return self._add(part.name, "int64", [ROWS, f"{part.name}.length"] if is_list else [ROWS], meaning)

    def _add_weights(self, ids: Port) -> Port:
        return self._add(f"{ids.name}.weights", "float32", ids.shape, ids.meaning | {"holds": "weights"})

    def _meaning(self, holds: str, feature: FeatureSpec, *keys: str) -> dict[str, Any]:
        readers = self._readers[feature.column_name]
        rules = {
            key: next(filter(None, (getattr(each, key, None) for each in readers)), None) for key in keys
        }
        brackets = any(each.brackets for each in readers)
        return {"holds": holds, "column": feature.column_name, **rules, "brackets": brackets}

    def _add(self, name: str, dtype: str, shape: list[int | str], meaning: dict[str, Any]) -> Port:
        """A feature may be called `score`, and a sparse one may have the name of a dense one."""
        while name in self._taken or name.startswith(OWN_PREFIX):
            name = f"_{name}"
        self._taken.add(name)
        self.inputs.append(Port(name, dtype, shape, meaning))
        return self.inputs[-1]
