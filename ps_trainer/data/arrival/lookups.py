"""Looks up paths in the data's store. Unlike fsspec's `exists`, an error never counts as a missing file."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ps_trainer.data.arrival.template import Template
from ps_trainer.data.files import DataFile, Listable, list_files
from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import is_transient, retrying, unmounted
from ps_trainer.storage import describe, open_url, outage, redact

LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 0.25, 2.0  # between two looks for a partition


def require_root(template: Template, data: Listable) -> None:
    if kind_of(template.root, data) is None:
        raise UserError(
            f"{template.key}: {redact(template.root)} does not exist; correct the path "
            "(a relative one starts at the config file's folder)"
        )


def await_root(template: Template, data: Listable) -> None:
    """Waits for a root folder that has vanished: its volume was unmounted, and the hour is not empty."""

    def find(fs: Any, path: str) -> None:
        try:
            fs.info(path)
        except FileNotFoundError:
            raise unmounted() from None

    _ask_store(template.root, data, find)


def kind_of(url: str, data: Listable) -> str | None:
    """`file`, `directory` or None."""
    return _ask_store(url, data, lambda fs, path: fs.info(path)["type"])


def ready_path(path: str, data: Listable) -> str:
    """What must exist for the partition to be ready."""
    return f"{path.rstrip('/')}/{data.ready_marker}" if data.ready_marker else path


def list_if_there(path: str, data: Listable) -> list[DataFile]:
    """A partition that is gone has no files, since users delete old data."""
    with suppress(FileNotFoundError):
        return list_files(path, data)
    return []


def first_bytes(file: DataFile, count: int, data: Listable) -> bytes | None:
    return _ask_store(file.path, data, lambda fs, path: fs.cat_file(path, start=0, end=min(count, file.size)))


def first_stored(urls: set[str], data: Listable) -> str | None:
    """The first of the URLs that exists. Each parent folder is listed once, to save requests."""
    urls = {url.rstrip("/") for url in urls}
    for parent in sorted({url.rpartition("/")[0] for url in urls}):
        names = _ask_store(parent, data, lambda fs, path: fs.ls(path, detail=False)) or ()
        if stored := urls & {f"{parent}/{name.rstrip('/').rpartition('/')[2]}" for name in names}:
            return min(stored)
    return None


def _ask_store(url: str, data: Listable, request: Callable[[Any, str], Any]) -> Any:
    """Makes a request of a URL's filesystem. Returns None if nothing is there."""
    fs, path = open_url(url, data.storage_options)
    try:
        return retrying(lambda: request(fs, path), redact(url), "list data")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Exception as error:
        raise unreadable(url, data, error) from None


def unreadable(url: str, data: Listable, error: Exception) -> Failure:
    problem = f"cannot read {redact(url)}: {describe(error, url, data.storage_options)}"
    return (
        outage(problem)
        if is_transient(error)
        else UserError(f"{problem}; check the path and who may read it")
    )
