"""The decorators that compile every Numba function of the project.

Numba renews a cached kernel only when the kernel's own file changes, although functions and constants from
other files are compiled into it. So a kernel is cached under a name that includes a hash of all it uses.
"""

# Numba's type hints lack the options `_nrt` and `no_cpython_wrapper`.
# mypy: disable-error-code="call-overload"

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import resolve_name
from typing import Any

import numba
from numba import extending

intrinsic: Any = extending.intrinsic  # to a type checker, an intrinsic has one parameter too many

# There is no `fastmath`, because a NaN must stay a NaN for the guard to see it.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_Global = tuple[str, str]  # the name of a module, and a name in it


def kernel(function: Callable) -> Any:
    """Compiles a function that Python calls. It cannot allocate arrays, and so needs no reference counts."""
    return numba.njit(cache=True, _nrt=False, **_OPTIONS)(_stamped(function))


def allocating_kernel(function: Callable) -> Any:
    """Compiles a function that Python calls, and that allocates arrays."""
    return numba.njit(cache=True, **_OPTIONS)(_stamped(function))


def inlined(function: Callable) -> Any:
    """Compiles a function into the kernels that call it. Python must not call it."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def called(function: Callable) -> Any:
    """Like `inlined`, but the compiler decides whether to inline the function."""
    return numba.njit(forceinline=False, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def _stamped(function: Callable) -> Callable:
    """Appends to a top-level function's name a hash of its source, and of every definition that it uses."""
    packages = {__package__, function.__module__.partition(".")[0]}
    sources: dict[_Global, str] = {}
    waiting = [(function.__module__, function.__name__)]
    while waiting:
        if (used := waiting.pop()) not in sources and used[0].partition(".")[0] in packages:
            sources[used], more = _definition(*used)
            waiting += more
    function.__qualname__ += "_" + hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]
    return function


@cache
def _definition(module: str, name: str) -> tuple[str, list[_Global]]:
    """Returns the source of the statements that define a global, and the globals that they mention."""
    lines, statements = _parse(module)
    source, mentioned, scope = "", list[_Global](), vars(sys.modules[module])
    for statement in statements.get(name, ()):
        if isinstance(statement, ast.ImportFrom):
            origin = resolve_name("." * statement.level + (statement.module or ""), scope["__package__"])
            mentioned += [(origin, each.name) for each in statement.names if name in (each.name, each.asname)]
            continue
        source += "".join(lines[statement.lineno - 1 : statement.end_lineno])
        for node in ast.walk(statement):
            match node:
                case ast.Name(id=other) if other in statements:
                    mentioned.append((module, other))
                case ast.Attribute(value=ast.Name(id=owner)) if inspect.ismodule(scope.get(owner)):
                    mentioned.append((scope[owner].__name__, node.attr))
    return source, mentioned


@cache
def _parse(module: str) -> tuple[list[str], dict[str, list[ast.stmt]]]:
    """Returns a module's lines, and for each global the top-level statements that set or change it."""
    path = sys.modules[module].__file__
    with open(path or "", encoding="utf-8") as file:
        lines = file.readlines()
    statements: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse("".join(lines)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = {statement.name}
        elif isinstance(statement, ast.ImportFrom):
            names = {each.asname or each.name for each in statement.names}
        else:  # a statement that assigns no name, such as `table[0] = 1`, may change any that it mentions
            nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names = {node.id for node in [each for each in nodes if type(each.ctx) is ast.Store] or nodes}
        for name in names:
            statements.setdefault(name, []).append(statement)
    return lines, statements
