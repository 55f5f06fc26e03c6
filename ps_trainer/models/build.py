"""Finds the class that `model.name` stands for, and builds the model."""

import inspect
import traceback
from collections.abc import Mapping

import torch
from torch import nn

from ps_trainer import variables
from ps_trainer.config.problems import nearest
from ps_trainer.config.references import expand_arguments
from ps_trainer.errors import UserError
from ps_trainer.models import gates, label_prior, label_scale
from ps_trainer.models.builtin import BUILT_IN, check_labels
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.objectives import objective_of
from ps_trainer.spec import ModelSpec
from ps_trainer.user_code import load_code


def build_model(
    spec: ModelSpec, copy: Mapping[str, bytes] | None = None, *, scale_labels: bool | None = None
) -> nn.Module:
    """Builds the model, with initial weights that depend only on the seed.

    `copy` is a snapshot's copy of the model's files, to use instead of those that `model.name` points to.
    `scale_labels` is `train.scale_labels`. It is kept in a buffer, so loading a checkpoint overrides it.
    """
    schema, name, args = Schema.of(spec), spec.name, expand_arguments(spec.args)
    model_class = find_class(name, copy)
    _check_arguments(model_class, spec)
    check_labels(name, spec.data.labels)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed % 2**64)
        try:
            model = model_class(schema, **args)
        except Exception as error:
            if variables.hide(details := traceback.format_exc().rstrip()) != details:
                raise UserError(f"model.args: {name} cannot be built:\n{variables.hide(details)}") from None
            if name not in BUILT_IN or not isinstance(error, TypeError | ValueError | RuntimeError):
                raise  # the traceback leads into the user's own code
            raise UserError(f"model.args: {name} cannot be built with {args}: {error}") from error
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            model.eval()(Batch.blank(schema, rows=2))
    objective = objective_of(model)
    objective.check(spec)
    if any(regressions := spec.data.regressions):
        scale_labels = objective.scales_labels if scale_labels is None else scale_labels
        label_scale.attach(model, [scale_labels and each for each in regressions])
    has_rate = [not (label.is_regression or label.is_graded) for label in spec.data.labels]
    label_prior.attach(model, [objective.has_prior and each for each in has_rate])
    model.add_module(gates.NAME, gates.FeatureGates(schema))
    _check_state(model, name)
    return model.train()


def find_class(name: str, copy: Mapping[str, bytes] | None = None) -> type[nn.Module]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    place, _, class_name = name.rpartition(":")
    if not place:
        meant = nearest(name, BUILT_IN)
        choices = f'use one of {", ".join(BUILT_IN)}, or "file.py:Class", or "package.module:Class"'
        fix = f"did you mean {meant}?" if meant else choices
        raise UserError(f'model.name: "{name}" is not a built-in model; {fix}')
    module = load_code("model.name", place, copy).module
    if not _is_model(getattr(module, class_name, None)):
        models = ", ".join(key for key, value in vars(module).items() if _is_model(value)) or "none at all"
        raise UserError(f'model.name: {place} has no torch.nn.Module named "{class_name}"; it has {models}')
    return getattr(module, class_name)


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _check_arguments(model_class: type[nn.Module], spec: ModelSpec) -> None:
    signature = inspect.signature(model_class)
    try:
        signature.bind("schema", **spec.args)
    except TypeError as error:
        raise UserError(
            f"model.args: {error}. A model is built as Class(schema, **args), "
            f"and {spec.name} takes ({', '.join(signature.parameters)})"
        ) from error


def _check_state(model: nn.Module, name: str) -> None:
    for key, parameter in model.named_parameters():
        if parameter.dtype != torch.float32:
            raise UserError(
                f'model.name: parameter "{key}" of {name} is {parameter.dtype}. '
                "Make it float32; train.precision sets the precision of the arithmetic"
            )
    tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in tensors or value.dtype == torch.bfloat16 or value.is_complex():
            raise UserError(
                f'model.name: "{key}" in the state of {name} cannot be saved. '
                "Make it a parameter, or a buffer of float32, float64, integers or booleans"
            )
