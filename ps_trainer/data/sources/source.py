"""An open split of a file, which is what a format reads from."""

import codecs
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

from ps_trainer.data.files import DataFile
from ps_trainer.data.sources.custom import piped
from ps_trainer.data.sources.opening import open_file, unreadable
from ps_trainer.data.sources.signatures import table_format, unread_format
from ps_trainer.data.sources.streams import HEAD_BYTES, decode
from ps_trainer.errors import UserError
from ps_trainer.outages import is_transient
from ps_trainer.spec import Dataset
from ps_trainer.storage import describe, redact


@dataclass
class Source:
    file: DataFile
    data: Dataset
    start: int  # the split is the bytes [start, stop) of the file
    stop: int
    head: bytes  # the first bytes of the file, whichever split this is
    stream: BinaryIO  # the whole file, decoded

    @property
    def name(self) -> str:
        return redact(self.file.path)

    @property
    def table_format(self) -> str | None:
        """`parquet`, `orc` or `arrow`, and None for text."""
        return table_format(self.head)

    @property
    def text_start(self) -> int:
        return len(codecs.BOM_UTF8) if self.head.startswith(codecs.BOM_UTF8) else 0

    @property
    def is_blank(self) -> bool:
        return len(self.head) < HEAD_BYTES and not self.head_lines(1)

    def head_lines(self, limit: int | None, start: int = 0) -> list[tuple[int, bytes]]:
        """Lists the first lines that are not blank, with their positions. Only the first may be cut short."""
        at, lines = max(start, self.text_start), list[tuple[int, bytes]]()
        may_be_cut = at == self.text_start
        while at < len(self.head) and len(lines) != limit:
            end = self.head.find(b"\n", at) + 1
            line = self.head[at : end or None]
            if line.strip() and (end or (may_be_cut and not lines) or len(self.head) < HEAD_BYTES):
                lines.append((at, line))
            at += len(line)
        return lines

    def read_at(self, start: int, size: int) -> bytes:
        """Reads some bytes without moving the stream."""
        position = self.stream.tell()
        self.stream.seek(start)
        content = self.stream.read(size)
        self.stream.seek(position)
        return content

    def lines_before(self, position: int) -> int:
        if position <= len(self.head):
            return self.head.count(b"\n", 0, position)
        known = _line_counts(self.file)
        at = max(start for start in known if start <= position)
        with _naming_the_file(self.file.path):
            while at < position:
                size = min(position - at, 4 << 20)
                known[at + size] = known[at] + self.read_at(at, size).count(b"\n")
                at += size
        return known[position]


@lru_cache(maxsize=1024)
def _line_counts(file: DataFile) -> dict[int, int]:
    """Remembers how many lines precede some positions, so that all splits of a file share one count."""
    return {0: 0}


@contextmanager
def open_source(file: DataFile, data: Dataset, start: int = 0, stop: int | None = None) -> Iterator[Source]:
    with _naming_the_file(file.path), (piped if data.command else open_file)(file, data) as raw:
        source = Source(file, data, start, file.size if stop is None else stop, *decode(raw, data.encoding))
        if what := unread_format(source.head):
            raise UserError(f"{source.name}: is {what}")
        yield source


@contextmanager
def _naming_the_file(path: str) -> Iterator[None]:
    """Turns any error in reading a file into one message that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{redact(path)}: is not whole text in its encoding ({error}); see data.encoding"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        # Decompressors and pyarrow raise OSError for damaged bytes, but only the system's has an errno.
        is_outage = bool(getattr(error, "errno", None)) and is_transient(error)
        raise unreadable(path, describe(error), is_outage) from None
