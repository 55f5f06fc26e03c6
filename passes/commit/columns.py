"""Carries dense weights over to a model with other features, column by column.

Only the model's code knows which column of a layer stands for which feature. So the model is built for the
old features and for the new ones, and both get the same random rows. Where a layer's input has a column
with the same values in both, that column means the same.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from msgspec.structs import replace
from torch import Tensor, nn

from passes.commit.dense_net import STATE
from ps_trainer.arrays import Arrays
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize
from ps_trainer.spec import ModelSpec
from ps_trainer.store.snapshot import WEIGHTS

_ROWS = 6
# A feature that only one of the models has gets values so small that they change no sum over all features.
_FAINT = 1e-12
_RECENT_BATCHES = 8  # what the stored moments still count for, so that a new dense feature soon has its own


class ColumnMap(NamedTuple):
    old_size: int
    new_size: int
    sources: np.ndarray
    targets: np.ndarray


def carry_columns(old: ModelSpec, new: ModelSpec, stored: Arrays, initial: Arrays) -> Arrays:
    """The stored arrays, with each layer's columns in their new places. A new column's weights are zero."""
    before = build_model(replace(new, data=old.data, tables=old.tables, stats=old.stats))
    after = build_model(new)
    _make_alike(before, after)
    seen_before, seen_after = _layer_inputs(before, old, new), _layer_inputs(after, new, old)
    carried = dict(stored)
    for name, tensor in before.state_dict().items():
        layer, _, own_name = name.rpartition(".")
        weights = stored.get(WEIGHTS + name)
        if (
            weights is None
            or weights.shape != tensor.shape
            or layer not in seen_before.keys() & seen_after.keys()
        ):
            continue
        module, columns = after.get_submodule(layer), _match(seen_before[layer], seen_after[layer])
        if (
            isinstance(module, Standardize)
            and own_name == "batches"
            and len(columns.targets) < columns.new_size
        ):
            carried[WEIGHTS + name] = np.asarray(weights.clip(max=_RECENT_BATCHES))
        if own_name == "bias" and isinstance(module, nn.Linear) and weights.shape == initial[name].shape:
            continue  # it belongs to the outputs
        blank = np.zeros_like(initial[name]) if isinstance(module, nn.Linear) else initial[name]
        if (moved := _move(weights, blank, columns)) is None:
            continue
        carried[WEIGHTS + name] = moved
        if STATE + name in stored:
            slots = (
                _move(each.reshape(weights.shape), np.zeros_like(blank), columns)
                for each in stored[STATE + name]
            )
            carried[STATE + name] = np.stack([np.ravel(each) for each in slots if each is not None])
    return carried


def _make_alike(before: nn.Module, after: nn.Module) -> None:
    """Gives both the same weights, and makes each linear layer's output independent of its input."""
    shared = before.state_dict()
    for name, tensor in after.state_dict().items():
        if name in shared and shared[name].shape == tensor.shape:
            tensor.copy_(shared[name])
    for layer in (*before.modules(), *after.modules()):
        if isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.weight)
            if layer.bias is not None and layer.in_features == layer.out_features:
                nn.init.zeros_(layer.bias)  # as wide as its input, so it may change with the features


def _layer_inputs(model: nn.Module, spec: ModelSpec, other: ModelSpec) -> dict[str, np.ndarray]:
    """What each layer is given for the random rows, as [any, columns]."""
    inputs: dict[str, np.ndarray] = {}
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and isinstance(given := arguments[0], Tensor) and given.ndim > 1:
            inputs.setdefault(names[module], given.flatten(0, -2).float().numpy().copy())

    for module in names:
        module.register_forward_pre_hook(note)
    schema = Schema.of(spec)
    dense, embeddings, stats = map(_random_columns, _column_names(spec), _column_names(other))
    lengths = torch.tensor([list(schema.sequences.values())] * _ROWS, dtype=torch.int32)
    with torch.no_grad():
        model.eval()(Batch(schema, dense, embeddings, lengths, stats, schema.scoring_phase))
    return inputs


def _column_names(spec: ModelSpec) -> list[list[str]]:
    """For each column of a batch's dense values, embeddings and stats."""
    data, widths = spec.data, Schema.of(spec).widths
    stats = spec.stats_inputs
    return [
        [f"dense {each.name} {at}" for each in data.dense for at in range(each.size)],
        [
            f"sparse {each.name} {at}"
            for each, width in zip(data.sparse, widths, strict=True)
            for at in range(width)
        ],
        [f"stats {each.name} {kind}" for each in data.sparse for kind in stats],
    ]


def _random_columns(names: list[str], others: list[str]) -> Tensor:
    shared, values = set(others), np.empty((_ROWS, len(names)), np.float32)
    for at, name in enumerate(names):
        drawn = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode())).uniform(0.1, 1, _ROWS)
        values[:, at] = drawn if name in shared else drawn * _FAINT
    return torch.from_numpy(values)


def _match(before: np.ndarray, after: np.ndarray) -> ColumnMap:
    old, new = _fingerprints(before), _fingerprints(after)
    pairs = np.array([(old[each], at) for each, at in new.items() if each in old], np.int64).reshape(-1, 2)
    return ColumnMap(len(old), len(new), pairs[:, 0], pairs[:, 1])


def _fingerprints(values: np.ndarray) -> dict[tuple[bytes, int], int]:
    """Each column's place, by its rounded values and by how many columns before it have the same."""
    places, seen = {}, Counter[bytes]()
    for at, column in enumerate((values.T + np.float32(0)).view(np.uint32) >> 14):  # adding 0 turns -0 into 0
        seen[key := column.tobytes()] += 1
        places[key, seen[key]] = at
    return places


def _move(array: np.ndarray, blank: np.ndarray, columns: ColumnMap) -> np.ndarray | None:
    """Moves the entries along the last axis, and any other that grew with it. None if they do not fit."""
    if array.ndim != blank.ndim or not array.ndim or not (len(columns.sources) or 0 in columns[:2]):
        return None
    sources, targets = [], []
    for axis, sizes in enumerate(zip(array.shape, blank.shape, strict=True), 1):
        if sizes == columns[:2] and (axis == array.ndim or sizes[0] != sizes[1]):
            sources.append(columns.sources)
            targets.append(columns.targets)
        elif sizes[0] == sizes[1]:
            sources.append(np.arange(sizes[0]))
            targets.append(sources[-1])
        else:
            return None
    moved = blank.copy()
    moved[np.ix_(*targets)] = array[np.ix_(*sources)]
    return moved
