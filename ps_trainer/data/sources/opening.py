"""Opens a data file, on a local disk or at any fsspec URL, and fails if it is not the one that was listed."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ps_trainer.data.files import DataFile
from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import is_refusal, is_transient, retrying, unmounted
from ps_trainer.spec import Dataset
from ps_trainer.storage import describe, is_url, open_for_ranges, outage, redact

_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 1 << 16, 1 << 20


def open_file(file: DataFile, data: Dataset) -> BinaryIO:
    if is_url(file.path):
        return io.BufferedReader(_RemoteFile(file, data), _REMOTE_READ_BYTES)
    return io.BufferedReader(_LocalFile(file, data), _LOCAL_READ_BYTES)


@contextmanager
def local_copy(file: DataFile, data: Dataset) -> Iterator[str]:
    """Gives a path that a user's code can open. A remote file is downloaded, and deleted afterwards."""
    with open_file(file, data) as stream:
        if not is_url(file.path):
            stream.read(1)
            yield file.path
            stream.seek(0, os.SEEK_END)
            stream.read(1)  # each read raises if the file has changed
            return
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, file.path.rpartition("/")[2])
            with open(path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path


def unreadable(path: str, cause: str, is_outage: bool = False) -> Failure:
    problem = f"{redact(path)}: cannot be read ({cause.strip()})"
    if is_outage:
        return outage(problem)
    return UserError(f"{problem}; mend or remove it, and run again")


def changed(file: DataFile) -> UserError:
    return UserError(
        f"{redact(file.path)}: has changed since it was listed; "
        "write a partition's ready marker only after its files, and run again"
    )


class _OpenFile(io.RawIOBase):
    """A file on which each read is a request of its own, so that a failed read can be made again."""

    def __init__(self, file: DataFile, data: Dataset) -> None:
        self._file, self._options, self._position = file, data.storage_options, 0
        self._name, self._templates = redact(file.path), data.path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer).cast("B")[: max(self._file.size - self._position, 0)]
        try:
            retrying(lambda: self._attempt(wanted), self._name, "read data")
        except Failure:
            raise
        except Exception as error:
            cause = describe(error, self._file.path, self._options)
            raise unreadable(self._file.path, cause, is_transient(error)) from None
        self._position += len(wanted)
        return len(wanted)

    def _attempt(self, buffer: memoryview) -> None:
        try:
            self._fill(buffer)
        except FileNotFoundError:
            path = self._file.path.removeprefix("file://")
            roots = (
                os.path.dirname(each.removeprefix("file://").partition("%")[0]) for each in self._templates
            )
            if any(
                root and path.startswith(root) and not is_url(root) and not os.path.isdir(root)
                for root in roots
            ):
                raise unmounted() from None
            raise

    def _fill(self, buffer: memoryview) -> None:
        """Fills the whole buffer with the bytes at the position."""
        raise NotImplementedError


class _LocalFile(_OpenFile):
    """Checks the file's size and time after each read, so that no byte of a changed file is parsed."""

    _stream: BinaryIO | None = None
    _modified: int | None = None  # as this host first saw it; hosts may each have a copy of the file

    def _fill(self, buffer: memoryview) -> None:
        try:
            self._stream = stream = self._stream or open(self._file.path, "rb")  # noqa: SIM115
            self._modified = self._modified or os.fstat(stream.fileno()).st_mtime_ns
            stream.seek(self._position)
            count, status = stream.readinto(buffer), os.fstat(stream.fileno())  # type: ignore[attr-defined]
        except OSError:
            self._let_go()  # a handle on a network filesystem can go stale
            raise
        if (count, status.st_size, status.st_mtime_ns) != (len(buffer), self._file.size, self._modified):
            raise changed(self._file)

    def close(self) -> None:
        self._let_go()
        super().close()

    def _let_go(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


class _RemoteFile(_OpenFile):
    def __init__(self, file: DataFile, data: Dataset) -> None:
        super().__init__(file, data)
        self._system, self._path = open_for_ranges(file.path, data.storage_options)
        # By default fsspec opens pyarrow's HDFS files as streams that cannot seek, and then seeks in them.
        is_arrow = type(self._system).__module__ == "fsspec.implementations.arrow"
        self._hints = {"seekable": True} if is_arrow else {}

    def _fill(self, buffer: memoryview) -> None:
        if buffer:
            start = self._position
            try:
                content = self._system.cat_file(
                    self._path, start=start, end=start + len(buffer), **self._hints
                )
            except Exception as error:  # Each store has its own error for a range beyond the end.
                if not is_transient(error) and not is_refusal(error) and (problem := self._problem()):
                    raise problem from None
                raise
            if len(content) != len(buffer):
                raise self._problem() or changed(self._file)
            buffer[:] = content

    def _problem(self) -> UserError | None:
        """Looks in the file's details for the cause of a read that went wrong."""
        details = self._system.info(self._path)
        if details["size"] != self._file.size:
            return changed(self._file)
        of_gcs, of_azure = details.get("contentEncoding"), details.get("content_settings") or {}
        encoding = of_gcs or of_azure.get("content_encoding")
        if encoding not in ("gzip", "deflate", "br"):
            return None
        return UserError(
            f"{self._name}: is stored with `Content-Encoding: {encoding}`, so it cannot be read in ranges; "
            "clear that property of the object, and run again. A gzip file is recognized without it"
        )
