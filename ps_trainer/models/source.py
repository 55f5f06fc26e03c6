"""Loads a user's model code, from where `model.name` says or from the copy that a dump holds."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import NamedTuple

import xxhash

from ps_trainer.errors import UserError

_ROLES = ("server", "worker", "passes")  # our top-level packages, whose names a user's files may share


class ModelCode(NamedTuple):
    module: ModuleType
    files: dict[str, bytes]  # its file and the siblings that it imported, by path from its folder


_loaded: dict[str, ModelCode] = {}


def load_source(place: str, copy: Mapping[str, bytes] | None = None) -> ModelCode:
    """Imports `place`, a file or a module's name. With `copy`, the file and its siblings come from there."""
    try:
        if not place.endswith(".py"):
            return _import_installed(place)
        return _run_copy(Path(place).name, frozenset(copy.items())) if copy else _run_file(Path(place))
    except ImportError as error:
        hint = "" if place.endswith(".py") else '. Install it, or name its file, as in "model.py:Class"'
        raise UserError(f"model.name: {place} cannot be imported: {error}{hint}") from error
    except SyntaxError as error:
        raise UserError(f"model.name: {error.filename} line {error.lineno}: {error.msg}") from error


def _import_installed(name: str) -> ModelCode:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ImportError("that is neither a module's name nor a file that ends in .py")
    module = importlib.import_module(name)
    path = Path(getattr(module, "__file__", None) or "")
    return ModelCode(module, {path.name: path.read_bytes()} if path.is_file() else {})


@cache
def _run_copy(name: str, files: frozenset[tuple[str, bytes]]) -> ModelCode:
    with TemporaryDirectory() as folder:
        for relative, content in files:
            path = Path(folder, relative)
            if not path.resolve().is_relative_to(Path(folder).resolve()):
                raise ImportError(f"its copy holds a file outside of its folder, {relative}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        siblings = [Path(relative).parts[0].removesuffix(".py") for relative, _ in files if relative != name]
        return _run_file(Path(folder, name), siblings)


def _run_file(path: Path, siblings: Iterable[str] = ()) -> ModelCode:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"model.name: cannot read {path}: {error.strerror}") from error
    # Under a private name, the file may be called anything, even server.py.
    name = f"_ps_trainer_model_{xxhash.xxh3_64_hexdigest(bytes(path) + content)}"
    if name not in _loaded:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        roles = [role for role in _ROLES if _shadows(path.parent, role)]
        imported = _run_beside(module, content, path, hidden={*roles, *siblings})
        _loaded[name] = ModelCode(module, {path.name: content, **imported})
    return _loaded[name]


def _run_beside(module: ModuleType, content: bytes, path: Path, hidden: set[str]) -> dict[str, bytes]:
    """Runs a file with its folder first on the path, as a script has it, and gives the siblings it imported.

    They are then taken out of `sys.modules`, and the `hidden` modules of the same names are put back.
    """
    folder = path.parent
    others = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in hidden}
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(content, path, "exec"), vars(module))
    finally:
        new = [name for name in sys.modules.keys() - before if _is_sibling(name, folder)]
        files = [sys.modules.pop(name).__file__ for name in new]
        sys.modules.update(others)
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = no_bytecode
    return {Path(file).relative_to(folder).as_posix(): Path(file).read_bytes() for file in files if file}


def _shadows(folder: Path, name: str) -> bool:
    """Whether the folder has a module of that name, other than the one that is imported already."""
    exists = (folder / f"{name}.py").exists() or (folder / name / "__init__.py").exists()
    return exists and not _is_sibling(name, folder)


def _is_sibling(name: str, folder: Path) -> bool:
    """A virtual environment may lie in the folder too, so the module's place must match its name."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return False
    place = folder.joinpath(*name.split("."))
    return spec.origin == f"{place}.py" or str(place) in (spec.submodule_search_locations or ())
