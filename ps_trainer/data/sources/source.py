"""An open split, as a format gets it."""

import codecs
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import DataFile, open_file
from ps_trainer.data.sources.custom import piped
from ps_trainer.data.sources.streams import HEAD_BYTES, decode, is_zip, naming_the_file
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.storage import redact


@dataclass
class Source:
    split: Split
    head: bytes  # the first bytes of the file, whichever split this is
    stream: BinaryIO  # the whole file, decoded

    @property
    def name(self) -> str:
        return redact(self.split.path)

    @property
    def text_start(self) -> int:
        return len(codecs.BOM_UTF8) if self.head.startswith(codecs.BOM_UTF8) else 0

    @property
    def is_blank(self) -> bool:
        return len(self.head) < HEAD_BYTES and not self.head_lines(1)

    def head_lines(self, limit: int | None, start: int = 0) -> list[tuple[int, bytes]]:
        """The first lines that are not blank, each with its position. Only the first may be cut short."""
        return list(islice(self._head_lines(max(start, self.text_start)), limit))

    def _head_lines(self, at: int) -> Iterator[tuple[int, bytes]]:
        is_first = at == self.text_start
        while at < len(self.head):
            end = self.head.find(b"\n", at) + 1
            line = self.head[at : end or None]
            if line.strip() and (end or is_first or len(self.head) < HEAD_BYTES):
                yield at, line
                is_first = False
            at += len(line)

    def read_at(self, start: int, size: int) -> bytes:
        """Leaves the stream where it was."""
        position = self.stream.tell()
        self.stream.seek(start)
        content = self.stream.read(size)
        self.stream.seek(position)
        return content

    def lines_before(self, position: int) -> int:
        if position <= len(self.head):
            return self.head.count(b"\n", 0, position)
        known = _line_counts(self.split.file)
        at = max(start for start in known if start <= position)
        with naming_the_file(self.split.path):
            while at < position:
                size = min(position - at, 4 << 20)
                known[at + size] = known[at] + self.read_at(at, size).count(b"\n")
                at += size
        return known[position]


@lru_cache(maxsize=1024)
def _line_counts(file: DataFile) -> dict[int, int]:
    """Lines before some positions. With these, a file with bad rows in every split is counted only once."""
    return {0: 0}


@contextmanager
def open_source(split: Split, data: DataSettings) -> Iterator[Source]:
    with naming_the_file(split.path), ExitStack() as stack:
        raw = stack.enter_context(piped(split.file, data) if data.command else open_file(split.file, data))
        source = Source(split, *decode(raw, data.encoding))
        if is_zip(source.head):
            raise UserError(f"{source.name}: is a zip archive or a spreadsheet; unpack it, or save it as CSV")
        yield source
