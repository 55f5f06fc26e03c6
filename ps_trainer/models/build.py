"""Finds the class that `model.name` stands for, and builds the model."""

import difflib
import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import torch
import xxhash
from torch import nn

from ps_trainer.config import Config
from ps_trainer.errors import UserError
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema

_ROLES = ("server", "worker", "passes")  # top-level packages of ours, with names that users' files have too


def build_model(config: Config, source: bytes | None = None) -> nn.Module:
    """A model whose weights depend only on the seed. `source` stands in for the file that defines it."""
    schema, name, args = Schema.of(config), config.model.name, config.model.args
    model_class = find_class(name, source)
    _check_arguments(model_class, config)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed % 2**64)
        try:
            model = model_class(schema, **args)
        except (TypeError, ValueError, RuntimeError) as error:
            if name not in BUILT_IN:
                raise  # the traceback leads into the user's own code
            raise UserError(f"model.args: {name} cannot be built with {args}: {error}") from error
        if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
            model.eval()(Batch.blank(schema, rows=2))
    _check_state(model, name)
    return model.train()


def find_class(name: str, source: bytes | None = None) -> type[nn.Module]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    module = find_module(name, source)
    place, _, class_name = name.rpartition(":")
    found = getattr(module, class_name, None)
    if not _is_model(found):
        models = [key for key, value in vars(module).items() if _is_model(value)]
        raise UserError(
            f'model.name: {place} has no torch.nn.Module named "{class_name}"; '
            f"it has {', '.join(models) or 'none at all'}"
        )
    return getattr(module, class_name)


def find_module(name: str, source: bytes | None = None) -> ModuleType:
    """The module that `file.py:Class` or `package.module:Class` names."""
    place = name.rpartition(":")[0]
    if not place:
        nearest = difflib.get_close_matches(name, BUILT_IN, n=1)
        raise UserError(
            f'model.name: "{name}" is not a built-in model. '
            + (f'Did you mean "{nearest[0]}"? ' if nearest else "")
            + f'Use one of {", ".join(BUILT_IN)}, or "file.py:Class", or "package.module:Class"'
        )
    try:
        if place.endswith(".py"):
            return _run_file(Path(place), source)
        return importlib.import_module(place)
    except ImportError as error:
        raise UserError(f"model.name: {place} cannot be imported: {error}") from error
    except SyntaxError as error:
        raise UserError(f"model.name: {error.filename} line {error.lineno}: {error.msg}") from error


def _run_file(path: Path, source: bytes | None) -> ModuleType:
    if source is None:
        try:
            source = path.read_bytes()
        except OSError as error:
            raise UserError(f"model.name: cannot read {path}: {error.strerror}") from error
    # Under a private name, the file may be called anything, even server.py.
    name = f"_ps_trainer_model_{xxhash.xxh3_64_hexdigest(bytes(path) + source)}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        with _siblings_first(path.parent):
            exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _siblings_first(folder: Path) -> Iterator[None]:
    """Lets a model file import its siblings as a script would, and keeps them from shadowing the roles."""
    shadowed = [name for name in _ROLES if (folder / f"{name}.py").exists()]
    ours = {name: sys.modules.pop(name) for name in shadowed if name in sys.modules}
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in shadowed:
            sys.modules.pop(name, None)
        sys.modules.update(ours)


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _check_arguments(model_class: type[nn.Module], config: Config) -> None:
    signature = inspect.signature(model_class)
    try:
        signature.bind("schema", **config.model.args)
    except TypeError as error:
        raise UserError(
            f"model.args: {error}. A model is built as Class(schema, **args), "
            f"and {config.model.name} takes ({', '.join(signature.parameters)})"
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
