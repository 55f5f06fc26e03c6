"""Guesses from a file's first rows what each column is: the label, numbers, ids, or of no use."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ps_trainer.data import formats
from ps_trainer.data.cells.block import Block
from ps_trainer.data.features.columns import Columns, loosely, suggest
from ps_trainer.data.files import DEFAULTS, DataFile
from ps_trainer.data.formats.arrow import as_lists_of_text
from ps_trainer.data.formats.header import find_header
from ps_trainer.data.formats.parquet import open_parquet
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.errors import UserError

SAMPLE_ROWS = 2000
Sample = dict[str, list[list[str]]]  # for each column, each row's values

_LABELS = ("label", "click", "clk", "isclick", "clicked", "y", "target", "conversion", "converted", "class")
_CLASSES = re.compile(r"(0|-?1)(\.0*)?|true|false|yes|no", re.IGNORECASE)
_ROW_ID = re.compile(r"(row|request|req|impression|event|log|sample)?id|index|unnamed:0|indexlevel0")
_TIME = re.compile(r"ts|time|date|datetime|.*timestamp|(event|log|request|click)time|createdat")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}")
_CATEGORY = re.compile(r"[\W_](id|level|group|code|type|bucket|class)$", re.IGNORECASE)
_AMOUNT = re.compile(
    r"^i\d+$|^(n|num)_|(^|[\W_])(count|cnt|price|amount|cost|total|sum|age|days|score|rate|ratio|ctr|duration"
    r"|seconds|minutes|length|size|distance|quantity|qty|clicks|views|income|dense)s?($|[\W_\d])",
    re.IGNORECASE,
)


@dataclass
class Guess:
    format: str
    rows: int
    columns: list[str] | None = None  # for a file that carries no names
    label: str = ""
    regression: bool = False
    dense: list[dict[str, Any]] = field(default_factory=list)
    sparse: list[dict[str, Any]] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # each unused column, with the reason


def guess(file: DataFile, label: str | None = None) -> Guess:
    with open_source(file, DEFAULTS) as source:
        if source.is_blank:
            raise UserError(f"{source.name}: is empty; name a file with rows")
        kind = formats.detect(source, [label] if label else ())
        sample, given = (
            (_sample_parquet(source), None) if kind == "parquet" else _sample_text(source, kind, label)
        )
    result = Guess(kind, max(map(len, sample.values()), default=0), given)
    if not result.rows:
        raise UserError(
            f"{source.name}: has no rows that can be read as {kind}; docs/data.md lists the formats"
        )
    result.label = _find_label(sample, label, result, source.name)
    for name, cells in sample.items():
        if name != result.label:
            _place(name, cells, result)
    if not result.dense and not result.sparse:
        raise UserError(f'{source.name}: has no column to learn from beside the label "{result.label}"')
    return result


def _sample_parquet(source: Source) -> Sample:
    with open_parquet(source) as file:
        batch = next(file.iter_batches(SAMPLE_ROWS, use_threads=False), None)
    return {name: as_lists_of_text(batch[name]) for name in batch.column_names} if batch else {}


def _sample_text(source: Source, kind: str, label: str | None) -> tuple[Sample, list[str] | None]:
    """Returns the sample, and the made-up names of the columns if the file has none."""
    names = formats.TEXT_FORMATS[kind].names(source)
    has_no_names = kind == "multislot" or (kind == "csv" and not find_header(source, ()).is_in_file)
    if kind in ("libsvm", "libffm") or (has_no_names and label and label not in names):
        names[0] = label or names[0]
    columns = Columns.as_ids([name for name in names if name], names if has_no_names else None)
    rows = list(islice(_rows(formats.TEXT_FORMATS[kind].read(source, columns)), SAMPLE_ROWS))
    sample = {name: [row.get(index, []) for row in rows] for name, index in columns.index.items()}
    return sample, names if has_no_names else None


def _rows(blocks: Iterable[Block]) -> Iterable[dict[int, list[str]]]:
    for block in blocks:
        first, text = 0, block.text.tobytes()
        for stop, fault in block.rows[["cells_stop", "fault"]].tolist():
            row: dict[int, list[str]] = {}
            for start, end, column, _ in block.cells[first:stop].tolist():
                row.setdefault(column, []).append(text[start:end].decode(errors="replace").strip())
            first = stop
            if not fault:
                yield row


def _find_label(sample: Sample, asked: str | None, result: Guess, place: str) -> str:
    binary = [name for name, cells in sample.items() if _mostly(_holds_class(cell) for cell in cells)]
    if asked:
        name = next(
            (name for name in (asked, *sample) if name in sample and loosely(name) == loosely(asked)), None
        )
        if name is None:
            raise UserError(f'--label: {place} has no column "{asked}"; {suggest(asked, list(sample))}')
        if name not in binary and not _mostly(
            len(cell) == 1 and _is_number(cell[0]) for cell in sample[name]
        ):
            raise UserError(
                f'--label: column "{name}" of {place} must hold 0 and 1, false and true, or numbers'
            )
        result.regression = name not in binary
        return name
    named = [name for usual in _LABELS for name in binary if loosely(name) == usual]
    if named or len(binary) == 1 or (binary and (result.columns or result.format == "feasign")):
        return (named or binary)[0]
    choices = ", ".join((binary or list(sample))[:20])
    raise UserError(f"{place}: cannot tell which column is the label; name it with --label, from: {choices}")


def _place(name: str, cells: list[list[str]], result: Guess) -> None:
    values = [value for cell in cells for value in cell]
    sizes = {len(cell) for cell in cells if cell}
    numbers = [float(value) for value in values if _is_number(value)]
    is_numeric = bool(values) and len(numbers) >= 0.99 * len(values)
    has_own_names = result.format in ("csv", "parquet", "jsonl")
    is_unique = len(set(values)) == len(values) == len(cells)
    if not values and result.format not in ("feasign", "libffm"):
        result.unused[name] = "it has no plain values in these rows"
    elif has_own_names and is_unique and _ROW_ID.fullmatch(loosely(name)):
        result.keep.append(name)
    elif _TIME.fullmatch(loosely(name)) or _mostly(bool(_DATE.match(value)) for value in values):
        result.unused[name] = "a time, which never comes again"
    elif is_numeric and len(sizes) == 1 and _are_amounts(name, values, numbers, has_own_names):
        result.dense.append({"name": name} | ({"size": max(sizes)} if sizes != {1} else {}))
    elif separator := _separator(values):
        result.sparse.append({"name": name, "separator": separator})
    else:
        result.sparse.append({"name": name})


def _are_amounts(name: str, values: list[str], numbers: list[float], has_own_names: bool) -> bool:
    """Whole numbers count as ids unless something says otherwise, as that mistake does less harm."""
    if not all(number.is_integer() for number in numbers):
        return True
    if _CATEGORY.search(name):
        return False
    return bool(_AMOUNT.search(name)) or (not has_own_names and any("." in value for value in values))


def _separator(values: list[str]) -> str | None:
    for separator in "|^;,":
        joined = [value for value in values if separator in value]
        if len(joined) > 0.05 * len(values) and not any(" " in value for value in joined):
            return separator
    return None


def _holds_class(cell: list[str]) -> bool:
    return len(cell) == 1 and bool(_CLASSES.fullmatch(cell[0]))


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in text
    except ValueError:
        return False


def _mostly(facts: Iterable[bool]) -> bool:
    """Checks that nearly all facts hold, so that a few bad rows do not change a guess."""
    seen = list(facts)
    return bool(seen) and sum(seen) >= 0.95 * len(seen)
