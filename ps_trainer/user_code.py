"""Imports a user's model or reader, from where the config says or from the copy that a dump holds."""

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


class UserCode(NamedTuple):
    module: ModuleType
    files: dict[str, bytes]  # the module's file and the siblings that it imported, by relative path


class _Unreadable(Exception):
    """The file itself cannot be read, as opposed to an OSError that its code raises."""


_loaded: dict[str, UserCode] = {}


def load_code(setting: str, place: str, copy: Mapping[str, bytes] | None = None) -> UserCode:
    """Imports `place`, a file or a module's name. With `copy`, the file and its siblings come from there.

    `setting` is the config key that names the code, for error messages.
    """
    try:
        if not place.endswith(".py"):
            return _import_installed(place)
        return _run_copy(Path(place).name, frozenset(copy.items())) if copy else _run_file(Path(place))
    except ImportError as error:
        hint = "" if place.endswith(".py") else ". Install it, or name a file that ends in .py"
        raise UserError(f"{setting}: {place} cannot be imported: {error}{hint}") from error
    except _Unreadable as error:
        raise UserError(f"{setting}: cannot read {place}: {error}") from error
    except SyntaxError as error:
        raise UserError(f"{setting}: {error.filename} line {error.lineno}: {error.msg}") from error


def _import_installed(name: str) -> UserCode:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ImportError("that is neither a module's name nor a file that ends in .py")
    module = importlib.import_module(name)
    path = Path(getattr(module, "__file__", None) or "")
    return UserCode(module, {path.name: path.read_bytes()} if path.is_file() else {})


@cache
def _run_copy(name: str, files: frozenset[tuple[str, bytes]]) -> UserCode:
    with TemporaryDirectory() as folder:
        for relative, content in files:
            path = Path(folder, relative)
            if not path.resolve().is_relative_to(Path(folder).resolve()):
                raise ImportError(f"its copy holds a file outside of its folder, {relative}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        siblings = [Path(relative).parts[0].removesuffix(".py") for relative, _ in files if relative != name]
        return _run_file(Path(folder, name), siblings)


def _run_file(path: Path, siblings: Iterable[str] = ()) -> UserCode:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _Unreadable(error.strerror) from error
    # Under a private name, the file may be called anything, even server.py.
    name = f"_ps_trainer_user_{xxhash.xxh3_64_hexdigest(bytes(path) + content)}"
    if name not in _loaded:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        roles = [role for role in _ROLES if _shadows(path.parent, role)]
        imported = _run_beside(module, content, path, hidden={*roles, *siblings})
        _loaded[name] = UserCode(module, {path.name: content, **imported})
    return _loaded[name]


def _run_beside(module: ModuleType, content: bytes, path: Path, hidden: set[str]) -> dict[str, bytes]:
    """Runs a file with its folder first on the path, like a script, and returns the siblings it imported.

    The `hidden` modules are out of `sys.modules` meanwhile, so that siblings may have their names. Afterwards
    the siblings are removed from there, and the hidden modules are put back.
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
