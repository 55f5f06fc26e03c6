"""Turns validation errors into lines that name the key and the fix, and never echo a secret."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ps_trainer.config.embedding import TableSettings
from ps_trainer.config.section import Section, alternatives, is_section, item_type
from ps_trainer.storage import redact

_EXPECTED = {
    **dict.fromkeys(["model_type", "dict_type"], "must be a group of keys, indented under it"),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], "must be a whole number"),
    **dict.fromkeys(["bool_type", "bool_parsing"], "must be true or false"),
    "tuple_type": "must be a list, such as [1, 2]",
    "string_type": "must be text; put it in quotes",
    "float_type": "must be a number",
    "float_parsing": "must be a number, such as 0.5 or 1e-3",
    "string_pattern_mismatch": "must be one ASCII character",
    "too_short": "has too few items",
    "too_long": "has too many items",
}


def describe(
    error: ValidationError,
    root: type[Section],
    written: Mapping[str, str] = {},
    of_a_file: Sequence[str] = (),
) -> list[str]:
    """Writes a line for each problem. `written` maps a value from the environment back to its `${NAME}`.

    `of_a_file` are the keys that a file may hold beside those of `root`.
    """
    problems = error.errors()
    # A list whose only item is wrong is also reported as too short, which would mislead.
    parents = {problem["loc"][:length] for problem in problems for length in range(len(problem["loc"]))}
    real = [each for each in problems if not (each["type"] == "too_short" and each["loc"] in parents)]
    return "\n".join(_describe_one(problem, root, written, of_a_file) for problem in real).splitlines()


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.strip().lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def _describe_one(
    problem: ErrorDetails, root: type[Section], written: Mapping[str, str], of_a_file: Sequence[str]
) -> str:
    key = _dotted(problem["loc"])
    match problem["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"{key}: unknown key; {_suggest_key(problem['loc'], root, of_a_file)}"
        case "missing" if isinstance(problem["loc"][-1], int):
            return f"{_dotted(problem['loc'][:-1])}: has too few items"
        case "missing":
            return f"{key}: is required; add it"
        case "too_short" | "string_too_short" if not problem["input"]:
            return f"{key}: is empty; give it a value"
        case "value_error" | "assertion_error":
            reason = redact(str(problem["ctx"]["error"]))
            for value, reference in written.items():
                reason = reason.replace(f'"{value}"', f'"{reference}"')
            return f"{key}: {reason}" if key else reason
    expected = _EXPECTED.get(problem["type"], problem["msg"].replace("Input should", "must"))
    value = problem["input"]
    if "storage_options" in key or isinstance(value, dict | list | tuple):
        return f"{key}: {expected}"
    if problem["type"] == "literal_error" and (meant := nearest(str(value), re.findall("'(.*?)'", expected))):
        expected += f"; did you mean {meant}?"
    return f"{key}: is {_show(value, written)}, but {expected}"


def _show(value: Any, written: Mapping[str, str]) -> str:
    if isinstance(value, str):
        return f'"{redact(written.get(value, value))}"'
    return "empty" if value is None else str(value).lower()


def _dotted(location: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _suggest_key(location: tuple[int | str, ...], root: type[Section], of_a_file: Sequence[str]) -> str:
    word = str(location[-1])
    parent = tuple(part for part in location[:-1] if isinstance(part, str))
    keys = [*_keys(root), *((key,) for key in of_a_file)]
    siblings = [key[-1] for key in keys if key[:-1] == parent]
    if parent == ("data", "sparse"):
        siblings += TableSettings.model_fields
    elsewhere = [".".join(key) for key in keys if word in (key[-1], ".".join(key))]
    if "." in word and elsewhere:
        return "in a file, write each part of it as a key of its own, indented under the one before"
    if elsewhere:
        return f"did you mean {' or '.join(elsewhere)}?"
    if meant := nearest(word, siblings):
        return f"did you mean {_dotted((*location[:-1], meant))}?"
    return f"the keys here are {', '.join(siblings)}"


def _keys(section: type[Section]) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (name,)
        kind = alternatives(field.annotation)[0]
        if is_section(inner := item_type(kind) or kind):
            yield from ((name, *rest) for rest in _keys(inner))
