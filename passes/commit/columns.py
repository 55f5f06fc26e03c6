"""Carries dense weights over to a model with other features, column by column, and compares the two models.

Only a model's code knows which column of a layer stands for which feature. So the old model and the new one
are given the same random rows. Where a layer's input has a column with the same values in both, that column
means the same. This is a guess, so `scores_alike` checks the result, and a model that fails is not published
until it has caught up.
"""

import logging
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from msgspec import structs
from torch import Tensor, nn

from passes.commit import differences
from passes.commit.dense_net import STATE
from ps_trainer.arrays import Arrays
from ps_trainer.models import gates
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.layers import Standardize
from ps_trainer.models.program import bind
from ps_trainer.models.scores import to_logits
from ps_trainer.spec import ModelSpec
from ps_trainer.store.models import ModelFiles, source_to_rebuild
from ps_trainer.store.snapshot import WEIGHTS
from ps_trainer.table.stats import successors

log = logging.getLogger("ps_trainer")

Column = tuple[str, int | str]  # the definition of a feature or a pair, and a place in its values or a stat

_ROWS = 6
_FAINT = 1e-12
_RECENT_BATCHES = 8  # what the stored moments still count for, so that a new dense feature soon has its own


class ColumnMap(NamedTuple):
    old_size: int
    new_size: int
    sources: np.ndarray
    targets: np.ndarray


class InputChange:
    """Makes random rows for both models. A feature has the same values in both if it is defined alike."""

    def __init__(self, old: ModelSpec, new: ModelSpec, old_files: ModelFiles) -> None:
        # A half-life's columns go by the name of the one that takes over its counts.
        old = structs.replace(old, stats=successors(old.half_lives, new.half_lives))
        self.old, self.new, self._old_files = old, new, old_files
        before, now = _features(old), _features(new)
        self.differ = before != now or (old.stats_inputs, old.pairs) != (new.stats_inputs, new.pairs)
        self.only_removes = set(now) < set(before)
        old_places = {feature: place for place, feature in enumerate(before[len(old.data.dense) :])}
        self.sparse_places = [old_places.get(feature, -1) for feature in now[len(new.data.dense) :]]
        """For each new sparse feature, its place among the old ones, or -1."""
        filled = {name for name, table in new.tables.items() if table.pretrained}
        filled |= old.tables.keys() - set(differences.reset_tables(old, new))
        self.trained_newcomers = [
            at
            for at, each in enumerate(new.data.sparse)
            if self.sparse_places[at] < 0 and each.table_name in filled
        ]
        """The places of the added sparse features whose embeddings are not zeros from the start."""
        old_columns, new_columns = ({each for part in _columns(spec) for each in part} for spec in (old, new))
        self._shared = {each for each in old_columns & new_columns if each[0]}
        loud = {
            *now[: len(new.data.dense)],
            *(now[len(new.data.dense) + at] for at in self.trained_newcomers),
            *set(before).intersection(now),
        }
        counted = structs.replace(old, ages=True).stats_inputs  # stored keys have ages from the start
        self._loud = self._shared | {
            (feature, part)
            for feature, part in new_columns
            if feature in loud and (isinstance(part, int) or part in counted)
        }

    def models(self) -> tuple[nn.Module, nn.Module]:
        source = source_to_rebuild(self._old_files, self.old, self.new)
        return build_model(self.old, source).eval(), build_model(self.new).eval()

    def old_output(self, model: nn.Module, batch: Batch) -> Tensor:
        """A user's model is rebuilt with today's siblings and variables, so its stored program decides."""
        files = self._old_files
        if not (files.own_file and files.program):
            return model(batch)
        stats = [batch.stats] if batch.schema.stats_size else []
        return bind(files.program, model.state_dict())(batch.dense, batch.embeddings, batch.lengths, *stats)

    def faint_batch(self, spec: ModelSpec) -> Batch:
        """A feature that only one model has is so faint that it changes no sum over all features."""
        return _batch(spec, self._shared, _FAINT)

    def first_batch(self, spec: ModelSpec) -> Batch:
        """Rows as they are just after the change, when a new table is still empty."""
        return _batch(spec, self._loud, 0.0)


def scores_alike(change: InputChange, stored: Arrays, carried: Arrays, initial: Arrays) -> bool:
    """Whether the new model with the carried weights gives the old model's scores."""
    outputs: list[Tensor] = []
    try:
        for model, spec, arrays in zip(
            change.models(), (change.old, change.new), (stored, carried), strict=True
        ):
            weights = {
                name: arrays[WEIGHTS + name] if WEIGHTS + name in arrays else initial[name]
                for name in model.state_dict()
            }
            model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
            batch = change.first_batch(spec)
            if (factors := gates.stored_factors(weights, batch.schema)) is not None:
                batch.embeddings *= torch.from_numpy(factors)
            with torch.no_grad():
                output = model(batch) if outputs else change.old_output(model, batch)
                outputs.append(to_logits(output, _ROWS, batch.schema))
    except Exception:  # a user's model may raise anything for rows that it does not expect
        log.debug("the old and the new model cannot be compared", exc_info=True)
        return False
    before, after = outputs
    return before.shape == after.shape and torch.allclose(before, after, rtol=1e-3, atol=1e-3)


def carry_columns(change: InputChange, stored: Arrays, initial: Arrays) -> Arrays:
    """The stored arrays, with each layer's columns in their new places. A new column's weights are zero."""
    try:
        before, after = change.models()
        _make_alike(before, after)
        seen_before = _layer_inputs(before, change.faint_batch(change.old))
        seen_after = _layer_inputs(after, change.faint_batch(change.new))
    except Exception:  # as above; the layers whose shapes have changed then start fresh
        log.debug("the layers' columns cannot be matched to the features", exc_info=True)
        return stored
    of_stats = _match(*(change.faint_batch(spec).stats.numpy() for spec in (change.old, change.new)))
    carried = dict(stored)
    for name, tensor in before.state_dict().items():
        layer, _, own_name = name.rpartition(".")
        weights = stored.get(WEIGHTS + name)
        if weights is None or weights.shape != tensor.shape or name not in initial:
            continue
        module, is_seen = after.get_submodule(layer), layer in seen_before.keys() & seen_after.keys()
        if not is_seen and weights.shape == initial[name].shape:
            continue
        # A tensor of no layer with an input, such as the `w` of `batch.stats @ w`, is tried on the stats.
        columns = _match(seen_before[layer], seen_after[layer]) if is_seen else of_stats
        if (
            isinstance(module, Standardize)
            and own_name == "batches"
            and len(columns.targets) < columns.new_size
        ):
            carried[WEIGHTS + name] = np.asarray(weights.clip(max=_RECENT_BATCHES))
        if own_name == "bias" and isinstance(module, nn.Linear) and weights.shape == initial[name].shape:
            continue  # it belongs to the outputs
        is_factor = isinstance(module, nn.Linear) or not is_seen
        blank = np.zeros_like(initial[name]) if is_factor else initial[name]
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


def _layer_inputs(model: nn.Module, batch: Batch) -> dict[str, np.ndarray]:
    """What each layer is given for the random rows, as [any, columns]."""
    inputs: dict[str, np.ndarray] = {}
    names = {module: name for name, module in model.named_modules()}

    def note(module: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and isinstance(given := arguments[0], Tensor) and given.ndim > 1:
            inputs.setdefault(names[module], given.flatten(0, -2).float().numpy().copy())

    for module in names:
        module.register_forward_pre_hook(note)
    with torch.no_grad():
        model(batch)
    return inputs


def _features(spec: ModelSpec) -> list[str]:
    """The definitions of the dense features, and then of the sparse ones."""
    return list(map(repr, differences.definitions(spec).items()))


def _columns(spec: ModelSpec) -> list[list[Column]]:
    """The columns of a batch's dense values, embeddings and stats. Those of no feature are always zero."""
    features, count = _features(spec), len(spec.data.dense)
    sizes = zip(features, [*(each.size for each in spec.data.dense), *Schema.of(spec).widths], strict=True)
    values: list[list[Column]] = [[(feature, at) for at in range(size)] for feature, size in sizes]
    by_name = dict(zip((each.name for each in spec.data.sparse), features[count:], strict=True))
    keys = (" with ".join(sorted(map(by_name.__getitem__, names))) for names in spec.stats_keys)
    stats: list[Column] = [(key, kind) for key in keys for kind in spec.stats_inputs]
    return [list(chain(*values[:count])), list(chain(*values[count:])), stats]


def _batch(spec: ModelSpec, loud: set[Column], others: float) -> Batch:
    """Each column's values follow from its name. Those that are not `loud` are multiplied by `others`."""
    schema, parts = Schema.of(spec), []
    for columns in _columns(spec):
        values = np.empty((_ROWS, len(columns)), np.float32)
        for at, column in enumerate(columns):
            drawn = np.random.default_rng(xxhash.xxh3_64_intdigest(repr(column).encode())).uniform(
                0.1, 1, _ROWS
            )
            values[:, at] = drawn if column in loud else drawn * others * bool(column[0])
        parts.append(torch.from_numpy(values))
    lengths = torch.tensor([list(schema.sequences.values())] * _ROWS, dtype=torch.int32)
    return Batch(schema, parts[0], parts[1], lengths, parts[2], schema.scoring_phase)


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
