"""An output behind fsspec, taken as an object store: whole objects, no appending, and retried requests."""

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from ps_trainer.storage import open_url, retrying

_WITHOUT_FOLDERS = {"s3", "gs", "gcs", "memory"}


class Remote:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._fs, root = open_url(url, options)
        self._root = root.rstrip("/")
        self._pid = os.getpid()
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self._has_folders = _WITHOUT_FOLDERS.isdisjoint(protocols)

    @property
    def fs(self) -> Any:
        if self._pid != os.getpid():  # Connections and their event loop do not survive a fork.
            self._fs, _ = open_url(self._url, self._options)
            self._pid = os.getpid()
        return self._fs

    def path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def read(self, name: str, start: int = 0) -> bytes:
        return retrying(lambda: self.fs.cat_file(self.path(name)))[start:]

    def exists(self, name: str) -> bool:
        # Unlike `info`, fsspec's own `exists` may take any error for absence.
        with suppress(FileNotFoundError):
            retrying(lambda: self.fs.info(self.path(name)))
            return True
        return False

    def list(self, name: str) -> list[str]:
        folder = self.path(name)
        paths = {path.rstrip("/") for path in retrying(lambda: self.fs.ls(folder, detail=False))}
        return [posixpath.basename(path) for path in paths - {folder}]

    def remove(self, name: str) -> None:
        # fsspec's `rm` would read "[" or "*" anywhere in the output's path as a pattern.
        found = retrying(lambda: self.fs.find(self.path(name), withdirs=self._has_folders, detail=True))
        for path in sorted(found, reverse=True):
            delete = self.fs.rmdir if found[path]["type"] == "directory" else self.fs.rm_file
            with suppress(FileNotFoundError):
                retrying(partial(delete, path))

    def write(self, name: str, data: bytes, durable: bool) -> None:
        self._make_parent(name)
        retrying(lambda: self.fs.pipe_file(self.path(name), data))

    @contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        """Spools to a nameless local file, so that the upload can be tried again from its start."""
        with tempfile.TemporaryFile() as spool:
            with open(os.dup(spool.fileno()), "wb") as file:
                yield file
            self._make_parent(name)
            retrying(lambda: self._upload(spool, name))

    def create(self, name: str, data: bytes, durable: bool) -> None:
        """Writes an object only if it is absent. `data` must differ from any other writer's."""

        def attempt() -> None:
            try:
                self.fs.pipe_file(self.path(name), data, mode="create")
            except Exception as error:
                # The error does not show who won: stores word a refusal differently, and a write whose
                # reply was lost is refused when it is sent again. So the object is read back.
                try:
                    stored = self.fs.cat_file(self.path(name))
                except FileNotFoundError:
                    raise error from None
                if stored != data:
                    raise FileExistsError(name) from None

        self._make_parent(name)
        retrying(attempt)

    def sync(self, name: str) -> None:
        """An object is durable once it is written."""

    def _upload(self, spool: IO[bytes], name: str) -> None:
        spool.seek(0)
        with self.fs.open(self.path(name), "wb") as target:
            shutil.copyfileobj(spool, target)

    def _make_parent(self, name: str) -> None:
        if self._has_folders:  # On S3 `makedirs` would create a misspelt bucket.
            retrying(lambda: self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True))
