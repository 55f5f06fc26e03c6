"""Carries a checkpoint's dense weights over to a changed config, and checks that the scores have stayed."""

from typing import NamedTuple

import numpy as np

from passes.commit import differences
from passes.commit.columns import InputChange, carry_columns, scores_alike
from passes.commit.dense_net import STATE, STEPS, TRAINED
from ps_trainer.arrays import Arrays
from ps_trainer.errors import UserError
from ps_trainer.models import gates, label_prior, label_scale
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.spec import ModelSpec
from ps_trainer.store.models import ModelFiles, model_fingerprint
from ps_trainer.store.snapshot import WEIGHTS

_OF_LABELS = (f"{label_scale.NAME}.", f"{label_prior.NAME}.")
_IS_SCALED = f"{label_scale.NAME}.is_scaled"


class Fit(NamedTuple):
    arrays: Arrays  # the stored dense arrays that are kept
    notes: list[str]  # for the user, on what has changed
    setback: str | None  # why the model may now be worse than the checkpoint's


def fit(
    old: ModelSpec,
    new: ModelSpec,
    stored: Arrays,
    initial: Arrays,
    *,
    old_files: ModelFiles,
    warm: bool,
) -> Fit:
    """Raises UserError for a change that cannot be honoured. `initial` is the new model's state dict."""
    differences.refuse(old, new, warm=warm)
    notes, carried, inputs = (
        list(differences.notes(old, new)),
        stored,
        InputChange(old, new, old_files),
    )
    if inputs.differ:
        carried = carry_columns(inputs, stored, initial) | _gates(inputs, stored, close=False)
    if not differences.keeps_labels(old, new):
        carried = {
            key: each for key, each in carried.items() if not key.removeprefix(WEIGHTS).startswith(_OF_LABELS)
        }

    shapes = {
        key.removeprefix(WEIGHTS): each.shape for key, each in carried.items() if key.startswith(WEIGHTS)
    }
    kept = {name for name, shape in shapes.items() if name in initial and initial[name].shape == shape}
    lost, fresh = _essential(shapes.keys() - kept, old), _essential(initial.keys() - kept, new)
    keys = {prefix + name for prefix in (WEIGHTS, STATE, STEPS) for name in kept}
    arrays = {key: array for key, array in carried.items() if key in keys}
    if fresh:
        notes.append(f"these dense weights start fresh: {', '.join(fresh)}")
    if _IS_SCALED in kept and arrays[WEIGHTS + _IS_SCALED].any() != initial[_IS_SCALED].any():
        notes.append("train.scale_labels is for a new model; this one keeps the units that it has learned")

    is_same = not inputs.differ and old_files.fingerprint == model_fingerprint(new)
    if is_same and not warm:  # any other model goes on from the weights that were served
        arrays |= {key: array for key, array in stored.items() if key.removeprefix(TRAINED) in kept}
    is_alike = is_same or scores_alike(inputs, stored, arrays, initial)
    if not is_alike and inputs.trained_newcomers:
        arrays |= _gates(inputs, stored, close=True)
        is_alike = scores_alike(inputs, stored, arrays, initial)
    if not warm:
        if _class_of(old) != _class_of(new) and (not is_alike or {old.name, new.name} <= BUILT_IN.keys()):
            raise UserError(
                f"model.name: the checkpoint holds {old.name}, but the config names {new.name}. "
                f"{differences.WARM_START}"
            )
        if lost and (not inputs.differ or old.args != new.args):
            shape = f"has shape {list(initial[lost[0]].shape)}" if lost[0] in initial else "is gone"
            raise UserError(
                f'model: "{lost[0]}" has shape {list(shapes[lost[0]])} in the checkpoint of {_model(old)}, '
                f"but {shape} in {_model(new)}. {differences.WARM_START}, which keeps what fits"
            )
    if redefined := differences.redefined(old, new):
        return Fit(arrays, notes, f'feature "{redefined[0]}" starts afresh')
    if differences.dropped_pairs(old, new):
        return Fit(arrays, notes, "the model has lost the stats of a pair")
    # A model that only loses features is meant to score otherwise.
    is_alike = (is_alike or (inputs.only_removes and not fresh)) and differences.keeps_labels(old, new)
    return Fit(arrays, notes, None if is_alike else "the changed model does not score as the old one did")


def _gates(inputs: InputChange, stored: Arrays, *, close: bool) -> Arrays:
    """The gates in the new order of features. With `close`, those of the trained newcomers are at zero."""
    places, gated = inputs.sparse_places, {}
    for key in (WEIGHTS + gates.OPENING, WEIGHTS + gates.IS_GATED, STATE + gates.OPENING):
        if key in stored:  # a newcomer's place is -1, where a zero is appended
            zero = np.zeros((*stored[key].shape[:-1], 1), stored[key].dtype)
            gated[key] = np.concatenate([stored[key], zero], axis=-1)[..., places]
    gated[WEIGHTS + gates.IS_GATED][inputs.trained_newcomers] = close
    return gated


def _essential(names: set[str], spec: ModelSpec) -> list[str]:
    """Leaves out our own layers, and the stats of a built-in model, which start at zero."""
    optional = (*_OF_LABELS, "stats.") if spec.name in BUILT_IN else _OF_LABELS
    return sorted(
        name for name in names if not name.startswith(optional) and not name.endswith(".firsts.chosen")
    )


def _class_of(spec: ModelSpec) -> str:
    """A model's file may move."""
    return spec.name.rpartition(":")[2]


def _model(spec: ModelSpec) -> str:
    return f"{spec.name} {spec.args}" if spec.args else spec.name
