"""Loads a Config from its files and overrides, reading the environment and making paths absolute."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ps_trainer import variables
from ps_trainer.config.extending import EXTENDS, Origins, parts_of, read_extended
from ps_trainer.config.job import Config
from ps_trainer.config.problems import describe
from ps_trainer.config.references import expand_arguments, expand_text
from ps_trainer.config.section import Section
from ps_trainer.config.text import MOST_LEVELS, read_value
from ps_trainer.errors import UserError
from ps_trainer.storage import is_url

_KEY = re.compile(r"[\w-]+(\.[\w-]+|\[\d+\])*")
_S = TypeVar("_S", bound=Section)


def load(source: str | Path | Config, overrides: Mapping[str, Any] = {}) -> Config:
    """Relative paths start at their own file's folder, or for a Config at the working folder."""
    return load_as(Config, source, overrides, _anchor)


def load_as(
    root: type[_S],
    source: str | Path | _S,
    overrides: Mapping[str, Any],
    anchor: Callable[[dict[str, Any], Path], dict[str, Any]],
) -> _S:
    """Loads any kind of config. `anchor` makes the paths among its settings absolute, from a folder."""
    written: dict[str, str] = {}
    is_file = not isinstance(source, Section)
    if isinstance(source, Section):
        document, origins = source.model_dump(), Origins(Path.cwd() / "config")
    else:
        document, origins = read_extended(Path(source).expanduser(), root, overrides)
        overrides = {key: value for key, value in overrides.items() if key != EXTENDS}

    def placed(line: str) -> str:
        """Adds the file that set the key with which a message starts."""
        return f"{origins.of(parts_of(line.partition(':')[0]))}: {line}" if is_file else line

    for key, value in overrides.items():
        if key.count(".") + key.count("[") > MOST_LEVELS:
            raise _too_deep(key)
        # A Config's own variables were expanded when it was loaded, so only its overrides are expanded.
        document = _with(document, parts_of(key), value if is_file else _expand(value, key, written), key)
        origins.note(parts_of(key), origins.last)
    try:
        settings = root.model_validate(_expand(document, "", written) if is_file else document)
        anchored = {file: anchor(settings.model_dump(), file.absolute().parent) for file in origins.files}
        return root.model_validate(origins.choose(anchored))
    except ValidationError as error:
        raise UserError("\n".join(map(placed, describe(error, root, written, [EXTENDS] * is_file)))) from None
    except UserError as error:
        raise UserError(placed(str(error))) from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Reads `KEY=VALUE` arguments. If a key is given twice, the later value counts."""
    overrides: dict[str, Any] = {}
    for position, argument in enumerate(arguments, 1):
        key, equals, text = argument.partition("=")
        if not equals or not _KEY.fullmatch(key):
            shown = f'"{key}"' if _KEY.fullmatch(key) and "." in key else f"number {position}"
            raise UserError(f"the override {shown} is not KEY=VALUE; write it like cluster.workers=4")
        overrides.pop(key, None)
        overrides[key] = read_value(text, key)
    return overrides


def _with(node: Any, parts: Sequence[str], value: Any, key: str) -> Any:
    """Returns a copy of a node with one value set. A YAML alias may share the node, so it is not changed."""
    if not parts:
        return value
    head, *rest = parts
    if isinstance(node, list | tuple):
        if not head.isdecimal() and len(node) == 1:
            return [_with(node[0], parts, value, key)]
        if not head.isdecimal() or int(head) >= len(node):
            raise UserError(f'{key}: "{head}" is no position in a list of {len(node)}; count from 0')
        return [_with(item, rest, value, key) if at == int(head) else item for at, item in enumerate(node)]
    if head == "0":
        return _with([node], parts, value, key)
    if not isinstance(node, dict):
        node = {} if node is None else {"name": node}
    return node | {head: _with(node.get(head), rest, value, key)}


def _expand(node: Any, key: str, written: dict[str, str]) -> Any:
    """Replaces each `${NAME}` by its variable. `written` maps each result to its original, for messages."""
    if key.count(".") + key.count("[") > 2 * MOST_LEVELS:  # aliases and overrides add levels to a file's
        raise _too_deep(key)
    if isinstance(node, dict):
        return {name: _expand(item, f"{key}.{name}".lstrip("."), written) for name, item in node.items()}
    if isinstance(node, list | tuple):
        return [_expand(item, f"{key}[{index}]", written) for index, item in enumerate(node)]
    return expand_text(node, key, written) if isinstance(node, str) else node


def _too_deep(key: str) -> UserError:
    return UserError(f"{key[:40]}...: is nested deeper than the limit of {MOST_LEVELS} levels")


def _anchor(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    data, model = settings["data"], settings["model"]
    paths = [(settings, "output"), (settings, "warm_start"), (settings["holdout"], "path")]
    for section, key in *paths, (settings["cluster"], "secret_file"):
        section[key] = section[key] and absolute(section[key], folder)
    if spill_path := settings["embedding"]["spill_path"]:
        settings["embedding"]["spill_path"] = absolute(spill_path, folder)
    for section in data, *settings["stages"], *settings["train"]["phases"]:
        if section["path"]:
            section["path"] = [absolute(path, folder, template=True) for path in section["path"]]
    for feature in data["sparse"]:
        if feature["init_from"]:
            feature["init_from"] = absolute(feature["init_from"], folder)
    if ":" not in model["name"]:  # a built-in model takes no credentials, and serves without the variables
        model["args"] = expand_arguments(model["args"], are_secret=False)
    model["name"] = _absolute_source(model["name"], folder)
    if data["reader"]:
        data["reader"] = _absolute_source(data["reader"], folder)
    if data["command"]:
        data["command"] = [_absolute_argument(argument, folder) for argument in data["command"]]
    return settings


def absolute(path: str, folder: Path, template: bool = False) -> str:
    if is_url(path):
        return path
    parts = list(Path(path).parts)
    if path.startswith("~"):
        folder /= os.path.expanduser(parts.pop(0))
    while parts[:1] == [".."]:
        folder, parts = folder.resolve().parent, parts[1:]
    # Only what the user wrote is a template: a % in the folder's own name is text.
    return str(Path(str(folder).replace("%", "%%") if template else folder, *parts))


def _absolute_argument(argument: str, folder: Path) -> str:
    """Makes an argument absolute if it looks like a path and names a file. A word such as `cat` stays."""
    text = variables.expand(argument, "data.command")
    is_relative_file = (
        ("." in text or "/" in text) and not text.startswith("/") and os.path.isfile(folder / text)
    )
    return absolute(argument, folder) if is_relative_file else argument


def _absolute_source(name: str, folder: Path) -> str:
    """Makes the file in `file.py:name` absolute. Built-in names and `package.module:name` stay."""
    file, _, attribute = name.rpartition(":")
    return f"{absolute(file, folder)}:{attribute}" if file.endswith(".py") else name
