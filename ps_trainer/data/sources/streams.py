"""A file's bytes as the formats want them: unpacked, in UTF-8, and with lines that end in a line feed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO, cast

from ps_trainer.data.files import unreadable
from ps_trainer.errors import UserError
from ps_trainer.storage import describe, redact

HEAD_BYTES = 128 << 10
_PIECE_BYTES = 256 << 10


def _open_zstd(stream: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")


_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_ENCODINGS = {
    rb"\xff\xfe\x00\x00|\x00\x00\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([\t-~]\x00){4}": "utf-16-le",
    rb"(\x00[\t-~]){4}": "utf-16-be",
}


def decode(stream: BinaryIO, encoding: str | None) -> tuple[bytes, BinaryIO]:
    """The first bytes, and the stream from its start. It can seek only if nothing had to be done to it."""
    head, stream = _peek(stream)
    if unpack := _recognize(head, _COMPRESSIONS):
        head, stream = _peek(from_pieces(pieces_of(unpack(stream))))
    if is_parquet(head) or is_zip(head):
        return head, stream
    encoding = _recognize(head, _ENCODINGS) or (None if head.startswith(codecs.BOM_UTF8) else encoding)
    if encoding and not codecs.lookup(encoding).name.startswith("utf-8"):
        texts = codecs.iterdecode(pieces_of(stream), encoding)
        head, stream = _peek(from_pieces(text.encode() for text in texts))
    if b"\r" in head and (b"\n" not in head or head.count(b"\r") > 2 * head.count(b"\n") + 2):
        head, stream = _peek(from_pieces(piece.replace(b"\r", b"\n") for piece in pieces_of(stream)))
    return head, stream


def is_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1\x15")


def is_zip(head: bytes) -> bool:
    return head.startswith(b"PK\x03\x04")


@contextmanager
def naming_the_file(path: str) -> Iterator[None]:
    """Turns what goes wrong while a file is read into one message."""
    try:
        yield
    except UnicodeError as error:
        raise UserError(
            f"{redact(path)}: is not whole text in its encoding ({error}); see data.encoding"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, describe(error)) from None


def pieces_of(stream: BinaryIO) -> Iterator[bytes]:
    while piece := stream.read(_PIECE_BYTES):
        yield piece


def from_pieces(pieces: Iterable[bytes]) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_Pieces(iter(pieces))))


def _recognize(head: bytes, signatures: dict[bytes, Any]) -> Any:
    return next((value for signature, value in signatures.items() if re.match(signature, head)), None)


def _peek(stream: BinaryIO) -> tuple[bytes, BinaryIO]:
    head = stream.read(HEAD_BYTES)
    if not stream.seekable():
        return head, from_pieces(chain([head], pieces_of(stream)))
    stream.seek(0)
    return head, stream


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._pieces, b""))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
