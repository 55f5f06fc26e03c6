"""Turns a file's bytes into what the formats expect: unpacked, in UTF-8, with line feeds as line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, cast

from ps_trainer.data.sources.signatures import table_format, unread_format

HEAD_BYTES = 128 << 10
_PIECE_BYTES = 256 << 10


def _open_with_arrow(codec: str, stream: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, codec)


# The libraries choose a codec by the file's name, but a compressed log is often just called `part-0`.
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(_open_with_arrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_open_with_arrow, "lz4"),
    # Hadoop's .deflate. At low levels its header is printable (`x^`), so a non-text byte must follow.
    rb"(?s)x[\x9c\xda]|x[\x01^].{0,200}?[\x00\xf8-\xff]": partial(_open_with_arrow, "gzip"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def decode(stream: BinaryIO, encoding: str | None) -> tuple[bytes, BinaryIO]:
    """Returns the first decoded bytes and the decoded stream, which can seek only if it is unchanged."""
    head, stream = _peek(stream)
    for signature, unpack in _OPENERS.items():
        if re.match(signature, head):
            head, stream = _peek(from_pieces(pieces_of(unpack(stream))))
            break
    if table_format(head) or unread_format(head):
        return head, stream
    encoding = _encoding_of(head, encoding)
    is_utf8 = encoding.startswith("utf-8")
    ends_with_cr = _lines_end_with_cr(head if is_utf8 else head.decode(encoding, "replace").encode())
    if is_utf8 and not ends_with_cr:
        return head, stream  # unchanged, so that the file can be cut into splits
    errors = "surrogateescape" if is_utf8 else "strict"  # a byte that is not UTF-8 costs only its own row
    text = io.TextIOWrapper(stream, encoding, errors, newline=None if ends_with_cr else "")
    return _peek(from_pieces(iter(lambda: text.read(_PIECE_BYTES).encode(errors=errors), b"")))


def _lines_end_with_cr(head: bytes) -> bool:
    return b"\r" in head and (b"\n" not in head or head.count(b"\r") > 2 * head.count(b"\n") + 2)


def _encoding_of(head: bytes, configured: str | None) -> str:
    """`json.detect_encoding` recognizes every BOM, and UTF-16 without a BOM by its zero bytes."""
    found = json.detect_encoding(head)
    # Stray zero bytes at the start of a UTF-8 file cost one bad row, and do not make it UTF-16.
    is_stray = found.endswith(("-le", "-be")) and not re.match(
        r"[\t-~]{4}", head[:16].decode(found, "replace")
    )
    return codecs.lookup(configured or "utf-8").name if found == "utf-8" or is_stray else found


def pieces_of(stream: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: stream.read(_PIECE_BYTES), b"")


def from_pieces(pieces: Iterable[bytes]) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_PieceStream(iter(pieces))))


def _peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    """Returns the first bytes, and a stream that still starts with them."""
    head = stream.read(HEAD_BYTES)
    if not stream.seekable():
        return head, from_pieces(chain([head], pieces_of(stream)))
    stream.seek(0)
    return head, stream


class _PieceStream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
