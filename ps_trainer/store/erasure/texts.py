"""Removes ids from the texts that an output keeps: samples of bad rows, metrics and logs."""

import json
from collections.abc import Iterator
from typing import Any

from ps_trainer.data.erased import unquoted, unquoted_reason
from ps_trainer.store.backends.disk import TEMPORARY
from ps_trainer.store.erasure.targets import Targets
from ps_trainer.store.output import Output

_REPORT = "report.html"
_FOLDERS_IN_TEXTS = ("metrics/parts", "logs/tensorboard")


def erase_from_texts(output: Output, targets: Targets) -> list[str]:
    """Returns notes for the user."""
    for name in filter(TEMPORARY.fullmatch, output.list()):  # A killed command's request may lie in one.
        output.remove(name)
    texts = [*files_in(output, "bad_rows", depth=1)]
    for folder in "metrics", "metrics/parts", "logs":
        texts += [name for name in files_in(output, folder) if name not in _FOLDERS_IN_TEXTS]
    for name in texts:
        before = output.read_or_empty(name).decode(errors="surrogateescape")
        if (after := "\n".join(_clean_line(line, targets) for line in before.split("\n"))) != before:
            output.write(name, after.encode(errors="surrogateescape"))
    if not output.exists(_REPORT):
        return []
    output.remove(_REPORT)
    return [f"Removed {_REPORT}, which may have shown them; `report` writes it again."]


def cleaned(value: Any, targets: Targets, key: str = "") -> Any:
    """A copy of stored JSON without the slices of the ids, and without what bad rows held."""
    if key == "slices" and isinstance(value, dict):
        return {
            column: {name: each for name, each in own.items() if not targets.is_named(column, name)}
            for column, own in value.items()
        }
    if key == "bad_samples":
        return [[path, line, unquoted_reason(reason)] for path, line, reason in value]
    if isinstance(value, dict):
        return {name: cleaned(each, targets, name) for name, each in value.items()}
    if isinstance(value, list):
        return [cleaned(each, targets) for each in value]
    return unquoted(value) if key in ("message", "text", "error") and isinstance(value, str) else value


def _clean_line(line: str, targets: Targets) -> str:
    if not line.startswith("{"):
        return unquoted(line)
    if '"slices"' not in line and unquoted(line) == line:
        return line
    try:
        before = json.loads(line)
    except ValueError:  # A crash tore it, so nobody can read it.
        return ""
    return line if (after := cleaned(before, targets)) == before else json.dumps(after)


def files_in(output: Output, folder: str, depth: int = 0) -> Iterator[str]:
    """The names that lie so many folders down. Those folders are days and passes, and so numbers."""
    for name in output.list(folder):
        if not depth:
            yield f"{folder}/{name}"
        elif name.isdigit():
            yield from files_in(output, f"{folder}/{name}", depth - 1)
