"""The file formats. Each is a module that is a `Format`."""

from collections.abc import Collection, Iterator
from typing import Protocol

from ps_trainer.data.cells.block import Block
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.formats import csv, feasign, jsonl, libffm, libsvm, multislot, parquet, slot
from ps_trainer.data.sources.source import Source
from ps_trainer.data.sources.streams import is_parquet

_SAMPLE_LINES, _SAMPLE_BYTES = 12, 600


class Format(Protocol):
    def likeness(self, line: str, wanted: Collection[str]) -> float:
        """How much the start of a line looks like this format, given the columns to be read; 0 is not."""

    def names(self, source: Source) -> list[str]:
        """The columns that the head of the file has. They are made up if it carries no names."""

    def read(self, source: Source, columns: Columns) -> Iterator[Block]:
        """The rows of the source's split."""


# Of two that are equally like a file, the earlier wins.
FORMATS: dict[str, Format] = {
    "csv": csv,
    "jsonl": jsonl,
    "libffm": libffm,
    "libsvm": libsvm,
    "feasign": feasign,
    "slot": slot,
    "multislot": multislot,
    "parquet": parquet,
}


def detect(source: Source, wanted: Collection[str] = (), setting: str = "auto") -> str:
    """By the head of the file, so all its splits agree."""
    if is_parquet(source.head):
        return "parquet"  # whatever the setting says, since it can be nothing else
    if setting != "auto":
        return setting
    lines = [_start_of(line) for _, line in source.head_lines(_SAMPLE_LINES)]
    return max(FORMATS, key=lambda name: sum(FORMATS[name].likeness(line, wanted) for line in lines))


def _start_of(line: bytes) -> str:
    if len(line) > _SAMPLE_BYTES:
        line = line[: line.rfind(b" ", _SAMPLE_BYTES // 2, _SAMPLE_BYTES) % (_SAMPLE_BYTES + 1)]
    return line.decode(errors="replace").strip()
