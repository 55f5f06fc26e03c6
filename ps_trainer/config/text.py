"""Reads YAML as its writer meant it: `1e-3` is a number, `007` is text, and a repeated key is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from ps_trainer.errors import UserError

MOST_LEVELS, _MOST_VALUES, _MOST_BYTES = 32, 100_000, 1 << 20
_TAG = "tag:yaml.org,2002:"
_INTEGER = r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)"
_FLOAT = r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]{1,2}|\.inf)"
_LAYOUT = re.compile(r"^[\ufeff \xa0-]*(\w+:[ \xa0]*)?", re.MULTILINE)
_IPV6_AND_PORT = re.compile(r"\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]:")
_HINTS = {
    "'\\t'": "indent with spaces, not tabs",
    "'%'": "put a value that starts with % in quotes",
    "but got '{'": "inside [ ] or { }, put a value with ${NAME} in quotes",
    "'`'": "remove the ``` lines around the settings",
    "alias": "put a value that starts with * in quotes",
    "mapping values": "check the indentation, and put a value that holds a colon and a space in quotes",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth = self._values = 0  # `_values` counts the values read so far, with aliases expanded
        self._sizes: dict[yaml.Node | None, int] = {}  # the number of values in each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        if self._depth == MOST_LEVELS:
            raise _refusal(f"is nested deeper than the limit of {MOST_LEVELS} levels", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._values += 1 + len(getattr(event, "value", "")) // 100  # a long text counts as several
            self._sizes[node] = self._values - before
        elif node in self._sizes:
            self._values += self._sizes[node]
        else:
            raise _refusal("a * refers to the list or group that it stands in", event.start_mark)
        if self._values > _MOST_VALUES:
            problem = f"holds over the limit of {_MOST_VALUES:,} values, with all that each * stands for"
            raise _refusal(problem, event.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # such as `!!int x`, or a number of 5,000 digits
            raise _refusal("holds a value that cannot be read; put it in quotes", node.start_mark) from None

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in lines:
                problem = f'the key "{key.value}" was already set on line {lines[key.value]}; keep one'
                raise _refusal(problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


def _refusal(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("bool", "null", "merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(_INTEGER + "$"), list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", re.compile(_FLOAT + "$"), list("-+.0123456789"))


class _FileLoader(_Loader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text copied from a web page has no-break spaces where YAML needs plain ones. Values keep theirs.
        self.buffer = _LAYOUT.sub(lambda match: match[0].replace("\xa0", " "), self.buffer)


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: cannot read the config ({error.strerror}); name a YAML file") from None
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path}: is larger than the limit of 1 MiB for a config; name a YAML file")
    try:
        document = yaml.load(content, _FileLoader)
    except yaml.YAMLError as error:
        if isinstance(error, yaml.reader.ReaderError) and error.encoding == "utf-8":
            line = content.count(b"\n", 0, error.position) + 1
            raise UserError(f"{path} line {line}: is not UTF-8 text; save the config as UTF-8") from None
        mark = getattr(error, "problem_mark", None)
        raise UserError(f"{path}{f' line {mark.line + 1}' if mark else ''}: {_explain(error)}") from None
    if not isinstance(document, dict):
        raise UserError(
            f"{path}: holds no settings; `ps-trainer init DATA_FILE` prints a config to start from"
        )
    return document


def read_value(text: str, key: str) -> Any:
    """Parses the value of an override or a variable. One that cannot start YAML, such as `%Y`, is text."""
    if text.startswith(("%", "*", "@", "`", "#", "|", ">", "!", "&", ",")) or _IPV6_AND_PORT.match(text):
        return text
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{key}: the value is not YAML: {_explain(error)}") from None


def _explain(error: yaml.YAMLError) -> str:
    """Describes a YAML error without quoting the line, an alias or a tag, any of which may be a secret."""
    if not isinstance(error, yaml.MarkedYAMLError):
        return "holds a character that YAML does not allow; save the config as UTF-8 text"
    problem = re.sub(r"(alias|tag|tag handle) ['\"].*", r"\1", error.problem or "")
    if error.context_mark and error.problem_mark and error.context_mark.line != error.problem_mark.line:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    hint = next((hint for sign, hint in _HINTS.items() if sign in problem), None)
    if (mark := error.problem_mark) and _IPV6_AND_PORT.search(mark.get_snippet() or ""):
        hint = "put an IPv6 address in quotes"
    return f"{problem}; {hint}" if hint else problem
