"""The file formats. Each one reads an open source into blocks of cells."""

from collections.abc import Collection
from functools import partial
from typing import Protocol

from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.features.folders import with_constants
from ps_trainer.data.formats import csv, jsonl, multislot, pairs
from ps_trainer.data.formats.lines import Parser
from ps_trainer.data.sources.source import Source
from ps_trainer.errors import UserError

_SAMPLE_LINES, _SAMPLE_BYTES = 12, 600


class TextFormat(Protocol):
    def likeness(self, line: str, wanted: Collection[str]) -> float:
        """Scores how much a line looks like this format, given the columns to read. 0 means not at all."""

    def names(self, source: Source) -> list[str]:
        """Lists the columns in the file's first rows, with made-up names if the file has none."""

    def parser(self, source: Source, columns: Columns) -> Parser:
        """Looks at the start of the file, and returns a function that reads any of its splits."""


# When two formats score the same for a file, the earlier one wins.
TEXT_FORMATS: dict[str, TextFormat] = {
    "csv": csv,
    "jsonl": jsonl,
    "libffm": pairs.LIBFFM,
    "libsvm": pairs.Libsvm(),
    "feasign": pairs.FEASIGN,
    "slot": pairs.SLOT,
    "multislot": multislot,
}


def detect(source: Source, wanted: Collection[str] = (), setting: str = "auto") -> str:
    """Names a file's format. Only the start of the file counts, so that all of its splits agree."""
    if source.table_format:
        return source.table_format  # whatever the setting says, since it can be nothing else
    if setting == "parquet":
        raise UserError(
            f"{source.name}: is not Parquet, as data.format says; remove that key to read it as text"
        )
    if setting != "auto":
        return setting
    lines, is_quoted = [], False
    for _, line in source.head_lines(_SAMPLE_LINES):
        if not is_quoted:  # a line inside a quoted cell may look like anything
            lines.append(_start_of(line))
        is_quoted ^= line.count(b'"') % 2 == 1
    return max(TEXT_FORMATS, key=lambda name: sum(TEXT_FORMATS[name].likeness(x, wanted) for x in lines))


def parser(source: Source, columns: Columns) -> Parser:
    """Decides how a file is read: its format and, for CSV, its header, delimiter and decimal mark."""
    if source.table_format:
        from ps_trainer.data.formats import tables  # a job that reads only text never loads pyarrow

        return partial(tables.read, columns=columns)
    text_format = TEXT_FORMATS[detect(source, columns.index, columns.data.format)]
    parse = text_format.parser(source, columns)
    if not columns.folders:
        return parse
    own = set(map(loosely, columns.data.columns or text_format.names(source)))
    values = {
        columns.index[name]: text
        for name, text in columns.folders.items()
        if text and loosely(name) not in own
    }
    return (lambda split: (with_constants(block, values) for block in parse(split))) if values else parse


def _start_of(line: bytes) -> str:
    if len(line) > _SAMPLE_BYTES:
        line = line[: line.rfind(b" ", _SAMPLE_BYTES // 2, _SAMPLE_BYTES) % (_SAMPLE_BYTES + 1)]
    return line.decode(errors="replace").strip()
