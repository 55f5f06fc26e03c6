"""Decides which parts of a checkpoint can still be used after the config has changed."""

from itertools import accumulate
from typing import NamedTuple

from passes.commit.columns import carry_columns
from passes.commit.dense_net import STATE, STEPS
from ps_trainer.arrays import Arrays
from ps_trainer.errors import UserError
from ps_trainer.models import label_scale
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.spec import ModelSpec
from ps_trainer.store.snapshot import WEIGHTS

_ADVICE = "Put the old value back, or train into a new output"
_LABEL_SCALE = f"{label_scale.NAME}."
_IS_SCALED = f"{_LABEL_SCALE}is_scaled"


class Fit(NamedTuple):
    arrays: Arrays  # the stored dense arrays that are kept
    notes: list[str]  # what starts fresh or is dropped
    whole: bool  # no dense weight starts fresh


def fit(old: ModelSpec, new: ModelSpec, stored: Arrays, initial: Arrays, *, warm: bool) -> Fit:
    """Raises UserError for a change that cannot be honoured. `initial` is the new model's state dict."""
    notes = _compare_tables(old, new)
    before, now = _inputs(old), _inputs(new)
    if _has_moved(old, new):
        raise UserError(
            f"data: the checkpoint's model takes its columns in the order {', '.join(before)}, "
            f"but the config gives {', '.join(now)}. Keep each column in its place, or train a new output"
        )
    if old.data.label_names == new.data.label_names and old.data.regressions != new.data.regressions:
        notes.append("a label's loss has changed to or from squared, so its scores have to be learned anew")
        stored = {key: each for key, each in stored.items() if not key.startswith(WEIGHTS + _LABEL_SCALE)}
    was_scaled, is_scaled = stored.get(WEIGHTS + _IS_SCALED), initial.get(_IS_SCALED)
    if was_scaled is not None and is_scaled is not None and was_scaled.any() != is_scaled.any():
        notes.append("train.scale_labels is for a new model; this one keeps the units that it has learned")
    same_inputs = before == now and old.half_lives == new.half_lives
    if not same_inputs:
        try:
            stored = carry_columns(old, new, stored, initial)
        except Exception as error:  # whatever a model raises when it lacks a feature that it asks for
            notes.append(
                f"{_model(new)} cannot run on the old features ({error!r}), so its columns are not kept"
            )

    shapes = {
        key.removeprefix(WEIGHTS): array.shape for key, array in stored.items() if key.startswith(WEIGHTS)
    }
    kept = {name for name, shape in shapes.items() if name in initial and initial[name].shape == shape}
    if same_inputs and not warm and (lost := _essential(shapes.keys() - kept, old)):
        shape = f"has shape {list(initial[lost[0]].shape)}" if lost[0] in initial else "is gone"
        raise UserError(
            f'model: "{lost[0]}" has shape {list(shapes[lost[0]])} in the checkpoint of {_model(old)}, but '
            f"{shape} in {_model(new)}. {_ADVICE} with warm_start set to this one, which keeps what fits"
        )
    if fresh := _essential(initial.keys() - kept, new):
        notes.append(f"these dense weights start fresh: {', '.join(fresh)}")

    keys = {prefix + name for prefix in (WEIGHTS, STATE, STEPS) for name in kept}
    return Fit({key: array for key, array in stored.items() if key in keys}, notes, not fresh)


def _essential(names: set[str], spec: ModelSpec) -> list[str]:
    """Leaves out the weights of a built-in model's stats, which change no score while they are at zero."""
    optional = ("stats.", _LABEL_SCALE) if spec.name in BUILT_IN else (_LABEL_SCALE,)
    return sorted(name for name in names if not name.startswith(optional))


def _compare_tables(old: ModelSpec, new: ModelSpec) -> list[str]:
    notes = []
    if (stored := old.half_lives) != (wanted := new.half_lives):
        start = "; the counts of a new half-life start at zero" if set(wanted) - set(stored) else ""
        notes.append(f"embedding.stats was {list(stored)} and is now {list(wanted)}{start}")
    for name, now in new.tables.items():
        was = old.tables.get(name)
        if was is None:
            notes.append(
                f'table "{name}" is new and starts {"from its init_from" if now.pretrained else "empty"}'
            )
            continue
        if was.dim != now.dim:
            raise UserError(
                f'embedding.dim: table "{name}" has dim {was.dim} in the checkpoint, '
                f"but {now.dim} in the config. {_ADVICE}"
            )
        if was.optimizer != now.optimizer:
            notes.append(f'table "{name}" used {was.optimizer}; the state of {now.optimizer} starts fresh')
        if now.pretrained and not was.pretrained:
            notes.append(f'table "{name}" is in the checkpoint, so its init_from is not read')
    gone = [name for name in old.tables if name not in new.tables]
    return notes + [f'table "{name}" is no longer in the config, and its keys are dropped' for name in gone]


def _has_moved(old: ModelSpec, new: ModelSpec) -> bool:
    """Whether columns were reordered at the same total width, which would give them each other's weights."""
    for before, now in zip(_widths(old), _widths(new), strict=True):
        starts = [
            dict(zip(each, accumulate(each.values(), initial=0), strict=False)) for each in (before, now)
        ]
        moved = any(starts[0][name] != starts[1][name] for name in before.keys() & now.keys())
        if moved and sum(before.values()) == sum(now.values()):
            return True
    return False


def _widths(spec: ModelSpec) -> list[dict[str, int]]:
    data, tables = spec.data, spec.tables
    sparse = {each.name: tables[each.table_name].dim for each in data.sparse}
    return [dict.fromkeys(data.label_names, 1), {each.name: each.size for each in data.dense}, sparse]


def _inputs(spec: ModelSpec) -> list[str]:
    """Everything about the data that decides the shape and the meaning of dense weights."""
    data = spec.data
    dense = [f"{each.name}[{each.size}]" if each.size > 1 else each.name for each in data.dense]
    sparse = [f"{each.name}[{each.sequence}]" if each.sequence else each.name for each in data.sparse]
    return [*data.label_names, *dense, *sparse]


def _model(spec: ModelSpec) -> str:
    return f"{spec.name} {spec.args}" if spec.args else spec.name
