"""Finds and opens data files, on a local disk or at any fsspec URL."""

import glob
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from ps_trainer.config.data import DataSettings
from ps_trainer.errors import Failure, OutageError, UserError
from ps_trainer.storage import describe, is_transient, is_url, open_url, redact, retrying

MARKER = "_SUCCESS"  # the default of data.ready_marker
DEFAULTS = DataSettings.model_construct(path=(), label=())  # for commands that have no config
_REMOTE_READ_BYTES = 1 << 20
_NOT_DATA = re.compile(
    r"[._#].*|~\$.*|.*(~|_\$folder\$|\._COPYING_)|(thumbs\.db|desktop\.ini|success|done|donefile(\.txt)?)"
    r"|.*\.(tmp|temp|swp|bak|crc|md5|sha256|done|lock|partial|filepart|crdownload|inprogress)",
    re.IGNORECASE,
)


class DataFile(NamedTuple):
    path: str
    size: int
    modified: float


def list_files(path: str, data: DataSettings) -> list[DataFile]:
    """Lists one file, or the data files anywhere below a folder, sorted. May raise FileNotFoundError."""
    try:
        return sorted(_list_remote(path, data) if is_url(path) else _list_local(path, data))
    except (FileNotFoundError, Failure):
        raise
    except Exception as error:  # each store has errors of its own
        kind = OutageError if is_transient(error) else UserError
        raise kind(
            f"{redact(path)}: cannot be listed: {describe(error, path, data.storage_options)}"
        ) from None


def list_named(path: str, data: DataSettings = DEFAULTS) -> list[DataFile]:
    """Lists the files of a path that a user typed. It is an error if there are none."""
    try:
        files = list_files(path, data)
    except FileNotFoundError:
        raise UserError(f"{redact(path)} does not exist") from None
    if not files:
        raise UserError(f"{redact(path)} holds no data file; name the files, or the folder that they lie in")
    return files


def any_local_file(data: DataSettings) -> DataFile | None:
    """Finds one data file of any local partition, without listing them all."""
    for template in data.path:
        pattern = re.sub(r"%-?.", lambda field: "%" if field[0] == "%%" else "*", glob.escape(template))
        for partition in islice(glob.iglob(re.sub(r"\*+", "*", pattern)), 100):
            for file in _list_local(partition, data):
                if file.size:
                    return file
    return None


def _is_data(name: str, data: DataSettings) -> bool:
    """Ready markers, hidden files and temporary files are not data."""
    return name != data.ready_marker and not _NOT_DATA.fullmatch(name)


def _list_local(path: str, data: DataSettings) -> Iterator[DataFile]:
    if not os.path.isdir(path):
        status = os.stat(path)
        if not os.path.isfile(path):
            raise UserError(f"{path}: is a pipe or a device, which cannot be read twice; save it to a file")
        yield DataFile(path, status.st_size, status.st_mtime)
        return
    for name in os.listdir(path):
        if _is_data(name, data):
            try:
                yield from _list_local(os.path.join(path, name), data)
            except FileNotFoundError:
                if os.path.islink(link := os.path.join(path, name)):
                    raise UserError(f"{link}: is a link to nothing; mend or remove it") from None


def _list_remote(url: str, data: DataSettings) -> Iterator[DataFile]:
    system, path = _open_store(url, data)
    system.invalidate_cache()
    path = path.rstrip("/")
    found = retrying(lambda: system.find(path, detail=True))
    if not found and not retrying(lambda: system.exists(path)):
        raise FileNotFoundError(redact(url))
    for name, details in found.items():
        below = name.lstrip("/").removeprefix(path.lstrip("/"))
        if not name.endswith("/") and all(_is_data(part, data) for part in below.split("/")[1:]):
            details = details or retrying(lambda name=name: system.info(name))  # type: ignore[misc]
            yield DataFile(url.rstrip("/") + below, details["size"], _modified(details))


def _open_store(url: str, data: DataSettings) -> tuple[Any, str]:
    try:
        return open_url(url, data.storage_options)
    except UserError as error:
        if error.__context__ and is_transient(error.__context__):
            raise OutageError(str(error)) from None
        raise


def _modified(details: dict[str, Any]) -> float:
    """Finds a file's modification time, for which each store has its own key and type."""
    for key in "LastModified", "mtime", "last_modified", "updated", "created":
        if isinstance(value := details.get(key), datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return 0.0


def open_file(file: DataFile, data: DataSettings) -> BinaryIO:
    if is_url(file.path):
        return io.BufferedReader(_RemoteFile(file, data), _REMOTE_READ_BYTES)
    stream = open(file.path, "rb")  # noqa: SIM115
    if os.fstat(stream.fileno()).st_size != file.size:
        stream.close()
        raise _changed(file)
    return stream


@contextmanager
def local_copy(file: DataFile, data: DataSettings) -> Iterator[str]:
    """Gives a path that a user's code can open. A remote file is downloaded, and deleted afterwards."""
    with open_file(file, data) as stream:
        if not is_url(file.path):
            yield file.path
            return
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, file.path.rpartition("/")[2])
            with open(path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path


def unreadable(path: str, cause: str, is_outage: bool = False) -> Failure:
    problem = f"{redact(path)}: cannot be read ({cause.strip()})"
    if is_outage:
        return OutageError(f"{problem}; run again when its store answers")
    return UserError(f"{problem}; mend or remove it, and run again")


def _changed(file: DataFile) -> UserError:
    return UserError(
        f"{redact(file.path)}: has changed since it was listed; "
        "write a partition's ready marker only after its files, and run again"
    )


class _RemoteFile(io.RawIOBase):
    """A remote file on which each read is a request of its own, so that a failed read can be retried."""

    def __init__(self, file: DataFile, data: DataSettings) -> None:
        self._file, self._options, self._position = file, data.storage_options, 0
        self._system, self._path = _open_store(file.path, data)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._file.size)
        if start >= stop:
            return 0
        try:
            content = retrying(lambda: self._system.cat_file(self._path, start=start, end=stop))
        except Exception as error:
            cause = describe(error, self._file.path, self._options)
            raise unreadable(self._file.path, cause, is_transient(error)) from None
        if len(content) != stop - start:
            raise _changed(self._file)
        buffer[: len(content)] = content
        self._position = stop
        return len(content)
