"""Reads YAML as its writer meant it: `1e-3` is a number, `007` is text, and a repeated key is an error."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from ps_trainer.errors import UserError

_TAG = "tag:yaml.org,2002:"
_INTEGER = r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)"
_FLOAT = r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]{1,2}|\.inf)"
_LAYOUT = re.compile(r"^[ \xa0-]*(\w+:[ \xa0]*)?", re.MULTILINE)
_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'%'": "put a value that starts with % in quotes",
    "but got '{'": "inside [ ] or { }, put a value with ${NAME} in quotes",
    "'`'": "remove the ``` lines around the settings",
    "alias": "put a value that starts with * in quotes",
    "mapping values": "check the indentation, and put a value that holds a colon and a space in quotes",
}


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                problem = f'the key "{key.value}" was already set on line {lines[key.value]}; keep one'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null", "merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(_INTEGER + "$"), list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", re.compile(_FLOAT + "$"), list("-+.0123456789"))


def read_file(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot read the config ({error.strerror}); name a YAML file") from None
    try:
        document = yaml.load(_decode(content, path), _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(f"{path}{f' line {mark.line + 1}' if mark else ''}: {_explain(error)}") from None
    if not isinstance(document, dict):
        raise UserError(
            f"{path}: holds no settings; `ps-trainer init DATA_FILE` prints a config to start from"
        )
    return document


def read_value(text: str, key: str) -> Any:
    """Parses the value of an override or a variable. One that cannot start YAML, such as `%Y`, is text."""
    if text.startswith(("%", "*", "@", "`", "#", "|", ">", "!", "&", ",")):
        return text
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{key}: the value is not YAML: {_explain(error)}") from None


def _decode(content: bytes, path: Path) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} line {line}: is not UTF-8 text; save the config as UTF-8") from None
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    return _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), text)


def _explain(error: yaml.YAMLError) -> str:
    """Describes a YAML error without quoting the line, an alias or a tag, any of which may be a secret."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return "holds a character that YAML does not allow; save the config as UTF-8 text"
    problem = re.sub(r"(alias|tag|tag handle) ['\"].*", r"\1", error.problem or "")
    if error.context_mark and error.problem_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    hint = next((hint for sign, hint in _HINTS.items() if sign in problem), None)
    return f"{problem}; {hint}" if hint else problem
