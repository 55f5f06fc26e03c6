"""A job's output folder, local or remote. Names are relative to it, and failures name their cause."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from ps_trainer import progress
from ps_trainer.errors import Failure, UserError
from ps_trainer.storage import NO_ROOM, describe, is_url, open_url, redact
from ps_trainer.store.backends.disk import Disk
from ps_trainer.store.backends.remote import Remote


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

    def path(self, name: str) -> str:
        """The full path or URL of a file, for messages and other programs."""
        return f"{self.url}/{name}" if name else self.url

    def read(self, name: str, start: int = 0) -> bytes:
        """Raises FileNotFoundError if there is no such file."""
        with self.explaining("read", name, FileNotFoundError):
            return self._backend.read(name, start)

    def read_or_empty(self, name: str, start: int = 0) -> bytes:
        with suppress(FileNotFoundError):
            return self.read(name, start)
        return b""

    def exists(self, name: str) -> bool:
        with self.explaining("read", name):
            return self._backend.exists(name)

    def list(self, name: str = "") -> list[str]:
        """The sorted names in a folder; none if it is missing."""
        with self.explaining("list", name), suppress(FileNotFoundError):
            return sorted(self._backend.list(name))
        return []

    def numbered(self, folder: str, suffix: str) -> Sequence[int]:
        """The numbers of the files in a folder that are named by eight or more digits and this suffix."""
        names = (re.fullmatch(rf"(\d{{8,}}){re.escape(suffix)}", name) for name in self.list(folder))
        return [int(name[1]) for name in names if name]

    def remove(self, name: str) -> None:
        """Removes a file, or a folder with all in it, if it is there."""
        with self.explaining("remove", name), suppress(FileNotFoundError):
            self._backend.remove(name)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Replaces a file atomically: readers see the old file or the new one, never a part."""
        with self.explaining("write", name):
            self._backend.write(name, data, durable)

    @contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        """A file to stream into. It appears when the block ends, and never if the block raises."""
        with ExitStack() as stack:
            with self.explaining("write", name):
                file = stack.enter_context(self._backend.open_write(name))
            try:
                yield file
            except OSError as error:
                raise self._failure("write", name, error) from None
            with self.explaining("write", name):
                stack.close()

    def create(self, name: str, data: bytes, durable: bool = True) -> None:
        """Writes a file only if there is none, else raises FileExistsError. `sync` makes its name durable."""
        with self.explaining("write", name, FileExistsError):
            self._backend.create(name, data, durable)

    def sync(self, name: str) -> None:
        """Makes a file or folder survive a power cut, with the names of the folders above it."""
        with self.explaining("write", name):
            self._backend.sync(name)

    @contextmanager
    def explaining(self, verb: str, name: str, *expected: type[OSError]) -> Iterator[None]:
        """Turns the errors of a store, other than the expected ones, into a Failure without secrets."""
        try:
            with progress.working():
                yield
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
        if isinstance(error, PermissionError):
            return UserError(f"{message}; check its permissions{'' if self.disk else ' and storage_options'}")
        if isinstance(error, NotADirectoryError):
            return UserError(f"{message}; the output must be a folder")
        return Failure(message)
