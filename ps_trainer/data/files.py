"""Finds data files, on a local disk or at any fsspec URL."""

import glob
import os
import re
import stat
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, Protocol

from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import is_transient, retrying
from ps_trainer.spec import Dataset
from ps_trainer.storage import describe, is_url, open_url, outage, redact, walk

MARKER = "_SUCCESS"  # the default of data.ready_marker
DEFAULTS = Dataset()  # for commands that have no config
_NOT_DATA = re.compile(
    r"[._#].*|~\$.*|.*(~|_\$folder\$|\._COPYING_)|(thumbs\.db|desktop\.ini|success|done|donefile(\.txt)?)"
    r"|.*\.(tmp|temp|swp|bak|crc|md5|sha256|done|lock|partial|filepart|crdownload|inprogress)",
    re.IGNORECASE,
)


class Listable(Protocol):
    """The settings that listing a folder needs."""

    @property
    def storage_options(self) -> dict[str, Any]: ...
    @property
    def ready_marker(self) -> str | None: ...


class DataFile(NamedTuple):
    path: str
    size: int
    modified: float


def list_files(path: str, data: Listable) -> list[DataFile]:
    """Lists one file, or the data files anywhere below a folder, sorted. May raise FileNotFoundError."""
    lister = _list_remote if is_url(path) else _list_local
    try:
        return retrying(lambda: sorted(lister(path, data)), redact(path), "list data")
    except (FileNotFoundError, Failure):
        raise
    except Exception as error:  # each store has errors of its own
        problem = f"{redact(path)}: cannot be listed: {describe(error, path, data.storage_options)}"
        raise outage(problem) if is_transient(error) else UserError(problem) from None


def list_named(path: str, data: Listable = DEFAULTS) -> list[DataFile]:
    """Lists the files of a path that a user typed. It is an error if there are none."""
    try:
        files = list_files(path, data)
    except FileNotFoundError:
        raise UserError(f"{redact(path)} does not exist") from None
    if not files:
        raise UserError(f"{redact(path)} holds no data file; name the files, or the folder that they lie in")
    return files


def any_local_file(data: Dataset) -> DataFile | None:
    """Finds one data file of any local partition, without listing them all."""
    for template in data.path:
        pattern = re.sub(r"%-?.", lambda field: "%" if field[0] == "%%" else "*", glob.escape(template))
        for partition in islice(glob.iglob(re.sub(r"\*+", "*", pattern)), 100):
            for file in _list_local(partition, data):
                if file.size:
                    return file
    return None


def _is_data(name: str, data: Listable) -> bool:
    """Ready markers, hidden files and temporary files are not data."""
    return name != data.ready_marker and not _NOT_DATA.fullmatch(name)


def _list_local(path: str, data: Listable) -> Iterator[DataFile]:
    status = os.stat(path)  # `isdir` would swallow an error
    if not stat.S_ISDIR(status.st_mode):
        if not stat.S_ISREG(status.st_mode):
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


def _list_remote(url: str, data: Listable) -> Iterator[DataFile]:
    system, path = open_url(url, data.storage_options)
    system.invalidate_cache()
    top = system.info(path := path.rstrip("/"))
    found = []
    if top["type"] == "directory" or not top["size"]:  # some writers mark a folder by an empty object
        found = list(walk(system, path, lambda name: _is_data(name, data)))
    for details in found or [top]:
        if details["type"] != "directory" and not details["name"].endswith("/"):
            below = details["name"].lstrip("/").removeprefix(path.lstrip("/"))
            yield DataFile(url.rstrip("/") + below, details["size"], _modified(details))


def _modified(details: dict[str, Any]) -> float:
    """Finds a file's modification time, for which each store has its own key and type."""
    for key in "LastModified", "mtime", "last_modified", "updated", "created":
        if isinstance(value := details.get(key), datetime):
            return value.timestamp()
        if isinstance(value, int | float):
            return float(value)
    return details.get("modification_time", 0) / 1000  # HDFS counts milliseconds
