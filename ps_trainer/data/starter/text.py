"""Writes the commented config that `init` prints."""

import json
import os
import re
import textwrap
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ps_trainer.config.days import format_days
from ps_trainer.data.features.columns import folder_columns
from ps_trainer.data.files import list_named
from ps_trainer.data.partition.folder import read_note
from ps_trainer.data.starter.guess import TABULAR, Guess, guess
from ps_trainer.data.starter.joined import DESCRIPTION, Joined
from ps_trainer.data.starter.partitions import Partitioning, find_partitioning
from ps_trainer.storage import is_url, redact

_KEY_COMMENTS = {"escape": "quotes in cells are written as Spark does", "delimiter": "between cells"}
_COMMON_NAMES = {"data", "log", "logs", "out", "partitions", "train"}
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,30})")
_PLAIN = re.compile(r"(?!(true|false|yes|no|on|off|null)$)[a-z_/][\w./%=-]*|\d+\.\.\d+", re.IGNORECASE)


def starter_config(path: str, label: str | None = None) -> str:
    """Writes a config for a data file, or for the largest file in a folder."""
    path = path if is_url(path) else os.path.abspath(path)
    files = list_named(path)
    file = max(files, key=lambda file: file.size)
    partitioning = find_partitioning(file.path, {each.path.rpartition("/")[0] + "/" for each in files})
    folders = folder_columns(file.path.removeprefix(path))
    times = partitioning.columns if partitioning else set()
    joined = read_note(f"{partitioning.root}/{DESCRIPTION}", Joined) if partitioning else None
    found = guess(file, label, {name: value for name, value in folders.items() if name not in times}, joined)
    name = _output_name(partitioning.templates[0].partition("%Y")[0] if partitioning else path)
    lines = [
        f"# Guessed from {found.rows:,} rows of {_text(redact(file.path))}.",
        "# Check the label and the features, then run: ps-trainer train THIS_FILE",
        _line(f"output: {_text(f'runs/{name}')}", "checkpoints and served models; relative to this file"),
        *(_partitions(partitioning) if partitioning else _one_pass(path)),
        *_features(found),
        "model:",
        _line(
            f"  name: {'mmoe' if len(found.labels) > 1 else 'wide_deep'}",
            'a built-in, or your own as "file.py:Class"',
        ),
        "train:",
        _line("  strategy: async", "or sync, half_async, geo"),
    ]
    if found.regression:
        lines.append(_line("  loss: squared", "the label holds other numbers than 0 and 1"))
    return "\n".join([*lines, "cluster:", "  workers: 2"])


def _output_name(path: str) -> str:
    """Names an output after its data. A folder such as `data` says little, so the one above it is added."""
    *above, last = ["", *(part for part in redact(path).split("/") if part and "=" not in part)]
    name = re.sub(r"(\.[a-z]\w*)?(\.(gz|bz2|xz|zst|zip|lz4))?$", "", last, count=1, flags=re.IGNORECASE)
    if name.lower() in _COMMON_NAMES and above:
        name = f"{above[-1]}-{name}"
    return re.sub(r"[^\w-]+", "-", name).strip("-") or "model"


def _partitions(partitioning: Partitioning) -> Iterator[str]:
    days = format_days(partitioning.start, partitioning.end)
    yield "passes:"
    yield _line(f"  days: {days}", f"what is there now; {days.partition('..')[0]}+ waits for more")
    yield _line(f"  minutes: {partitioning.minutes}", "data per pass: one partition, or a multiple")
    doubt = "" if partitioning.timezone else "; nothing in them shows it"
    yield _line(f"  timezone: {partitioning.timezone or 'UTC'}", f"the clock of the folders' names{doubt}")
    yield "data:"
    paths = [_text(redact(template)) for template in partitioning.templates]
    yield f"  path: {paths[0]}" if len(paths) == 1 else "\n    - ".join(["  path:", *paths])
    yield f"  partition_minutes: {partitioning.minutes}"
    if not partitioning.has_markers:
        yield _line(
            "  ready_marker: null",
            "there is no _SUCCESS, so a partition is ready when it is over and at rest",
        )
    if partitioning.has_gaps:
        yield _line("  on_missing: skip", "some partitions between the first and the last are absent")


def _one_pass(path: str) -> Iterator[str]:
    yield "# This data is not in time partitions, so it is the one partition of a run of one pass."
    yield "# To train hour by hour, cut it with `ps-trainer partition`, and run `init` on the result."
    yield "passes:"
    yield _line("  days: 20240101+1", "any one day")
    yield "  minutes: 1440"
    yield "data:"
    yield f"  path: {_text(redact(path).replace('%', '%%'))}"
    yield "  partition_minutes: 1440"
    yield "  ready_marker: null"


def _features(found: Guess) -> Iterator[str]:
    if found.format in TABULAR and "delimiter" not in found.keys:  # a file to score may be another of these
        yield _line("  format: auto", f"this file is {found.format}")
    else:
        yield f"  format: {found.format}"
    for key, value in found.keys.items():
        yield _line(f"  {key}: {_text(value)}", _KEY_COMMENTS[key])
    if found.missing_words:
        words = ", ".join(map(_text, sorted(found.missing_words)))
        yield _line(f"  missing_words: [{words}]", "count as empty cells")
    if found.columns:
        yield "  # The file carries no names. These are made up, in the order of its columns."
        yield _list("columns", [{"name": name} for name in found.columns])
    if any("loss" in each for each in found.labels):
        yield "  # Under `fake_negative`, a row comes first as a negative, and again if it converts."
    yield _list("label", found.labels) if found.labels else f"  label: {_text(found.label)}"
    if found.dense:
        yield "  # Numbers, whose size means something."
        yield _list("dense", found.dense)
    if found.sparse:
        yield "  # Ids, each with an embedding of its own. Move a count or an amount to `dense`."
        yield _list("sparse", found.sparse)
    if found.keep:
        yield "  # Copied into predictions."
        yield _list("keep", [{"name": name} for name in found.keep])
    if found.group:
        yield _line(f"  group: {_text(found.group)}", "adds metrics of the order within each request")
    for name, reason in found.doubts.items():
        yield f"  # Look at {_text(name)}: {reason}."
    for name, reason in found.unused.items():
        yield f"  # Not used: {_text(name)}: {reason}."


def _list(key: str, features: list[dict[str, Any]]) -> str:
    items = []
    for _, group in groupby(enumerate(features), _run):
        run = [feature for _, feature in group]
        if len(run) > 2:
            run = [run[0] | {"name": f"{run[0]['name']}..{run[-1]['name']}"}]
        items += [_item(feature) for feature in run]
    # Lines may break only between items, so the spaces within them are hidden from the wrapping.
    text = f"  {key}: [{', '.join(item.replace(' ', chr(0)) for item in items)}]"
    lines = textwrap.wrap(text, 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines).replace(chr(0), " ")


def _run(numbered: tuple[int, dict[str, Any]]) -> Any:
    """Returns a key that is equal for neighbouring features which one range, such as `C1..C26`, can name."""
    position, feature = numbered
    match = _NUMBERED.fullmatch(feature["name"])
    return (match[1], int(match[2]) - position, feature | {"name": ""}) if match else position


def _item(feature: dict[str, Any]) -> str:
    if len(feature) == 1:
        return _text(feature["name"])
    return "{" + ", ".join(f"{key}: {_text(value)}" for key, value in feature.items()) + "}"


def _text(value: str | int) -> str:
    """Quotes a value so that YAML reads it back unchanged, whatever it holds."""
    if isinstance(value, int) or _PLAIN.fullmatch(value):
        return str(value).lower() if isinstance(value, bool) else str(value)
    quoted = json.dumps(value.replace("${", "$${"), ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)


def _line(setting: str, comment: str) -> str:
    return f"{setting:<30}  # {comment}"
