"""A job's output folder, local or remote. Names are relative to it, and failures name their cause."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import IO, Any, TypeVar

from ps_trainer.errors import Failure, UserError
from ps_trainer.outages import NO_ROOM, is_refusal, is_transient, retrying
from ps_trainer.storage import describe, is_url, open_url, outage, redact
from ps_trainer.store.backends.disk import Disk
from ps_trainer.store.backends.remote import Remote

T = TypeVar("T")


class Output:
    """Reads and writes files, and creates nothing until the first write.

    `url` is absolute and has no credentials, so it is safe to show.
    """

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> None:
        url = os.fspath(url)
        if url.startswith(("file://", "local://")):
            url = open_url(url)[1]
        self._location, self._options = url, options or {}
        self.disk = None if is_url(url) else Disk(os.path.abspath(url))
        self._backend = self.disk or Remote(url, self._options)
        self.url = self.disk.root if self.disk else redact(url).rstrip("/")
        self.is_local = self.disk is not None

    @cached_property
    def can_append(self) -> bool:
        """False for an object store, even a mounted one. Only a writer may ask, since finding out writes."""
        return self.disk is not None and self.request("write", "", self.disk.can_append)

    def path(self, name: str) -> str:
        """The full path or URL of a file, for messages and other programs."""
        return f"{self.url}/{name}" if name else self.url

    def read(self, name: str, start: int = 0) -> bytes:
        """Raises FileNotFoundError if there is no such file."""
        return self.request("read", name, lambda: self._backend.read(name, start), FileNotFoundError)

    def read_or_empty(self, name: str, start: int = 0) -> bytes:
        with suppress(FileNotFoundError):
            return self.read(name, start)
        return b""

    def exists(self, name: str) -> bool:
        return self.request("read", name, lambda: self._backend.exists(name))

    def list(self, name: str = "") -> list[str]:
        """The sorted names in a folder; none if it is missing."""
        with suppress(FileNotFoundError):
            return sorted(self.request("list", name, lambda: self._backend.list(name), FileNotFoundError))
        return []

    def numbered(self, folder: str, suffix: str) -> Sequence[int]:
        """The numbers of the files in a folder that are named by eight or more digits and this suffix."""
        names = (re.fullmatch(rf"(\d{{8,}}){re.escape(suffix)}", name) for name in self.list(folder))
        return [int(name[1]) for name in names if name]

    def remove(self, name: str) -> None:
        """Removes a file, or a folder with all in it, if it is there."""
        with suppress(FileNotFoundError):
            self.request("remove", name, lambda: self._backend.remove(name), FileNotFoundError)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Replaces a file atomically: readers see the old file or the new one, never a part."""
        self.request("write", name, lambda: self._backend.write(name, data, durable))

    @contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        """A file to stream into. It appears when the block ends, and never if the block raises."""
        with ExitStack() as stack:
            file = self.request("write", name, lambda: stack.enter_context(self._backend.open_write(name)))
            try:
                yield file
            except OSError as error:
                raise self._failure("write", name, error) from None
            try:
                stack.close()
            except Exception as error:
                raise self._failure("write", name, error) from None

    def create(self, name: str, data: bytes, durable: bool = True) -> None:
        """Writes a file only if there is none, else raises FileExistsError. `sync` makes its name durable."""
        self.request("write", name, lambda: self._backend.create(name, data, durable), FileExistsError)

    def sync(self, name: str) -> None:
        """Makes a file or folder survive a power cut, with the names of the folders above it."""
        self.request("write", name, lambda: self._backend.sync(name))

    def request(self, verb: str, name: str, action: Callable[[], T], *expected: type[OSError]) -> T:
        """Calls `action` with retries. An unexpected error becomes a Failure that quotes no secret."""

        def attempt() -> T:
            try:
                return action()
            except FileNotFoundError:
                if self.disk:
                    self.disk.require_root()
                raise

        try:
            return retrying(attempt, self.url, f"{verb} {self.url}")
        except Failure:
            raise
        except expected as error:
            raise type(error)(self.path(name)) from None
        except Exception as error:
            raise self._failure(verb, name, error) from None

    def _failure(self, verb: str, name: str, error: Exception) -> Failure:
        message = f"cannot {verb} {self.path(name)}: {describe(error, self._location, self._options)}"
        if getattr(error, "errno", None) in NO_ROOM:
            return Failure(f"{message}. The last commit is whole; make room and run the same command again")
        if is_transient(error):
            return outage(message)
        if is_refusal(error):
            return UserError(f"{message}; check its permissions{'' if self.disk else ' and storage_options'}")
        if isinstance(error, NotADirectoryError):
            return UserError(f"{message}; the output must be a folder")
        if isinstance(error, FileNotFoundError) and not self.disk:
            return UserError(f"{message}; the bucket or container must exist")
        return Failure(message)
