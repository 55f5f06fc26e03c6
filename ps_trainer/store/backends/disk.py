"""An output on a mounted filesystem, which can append, rename and fsync."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Literal

TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")
"""The name of a file that is still being written."""


class Disk:
    def __init__(self, root: str) -> None:
        self.root = root
        self._durable_folders: set[str] = set()  # Folders in the root whose own names are fsynced already.

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def read(self, name: str, start: int = 0) -> bytes:
        with open(self.path(name), "rb", buffering=0) as file:
            file.seek(start)
            return file.readall()

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def list(self, name: str) -> list[str]:
        return os.listdir(self.path(name))

    def remove(self, name: str) -> None:
        path = self.path(name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def write(self, name: str, data: bytes, durable: bool) -> None:
        with self.open_write(name, durable) as file:
            file.write(data)

    @contextmanager
    def open_write(self, name: str, durable: bool = True) -> Iterator[BinaryIO]:
        folder = os.path.dirname(name)
        temporary = os.path.join(folder, f".{secrets.token_hex(8)}.tmp")
        with self._new_file(temporary, durable) as file:
            yield file
        os.replace(self.path(temporary), self.path(name))
        if durable:
            self.sync(folder)

    def create(self, name: str, data: bytes, durable: bool) -> None:
        with self._new_file(name, durable) as file:
            file.write(data)

    def open(self, name: str, mode: Literal["ab", "xb"]) -> BinaryIO:
        """Opens a file to write, and makes its folders if they are missing."""
        if not os.path.exists(folder := os.path.dirname(self.path(name))):
            is_new = not os.path.isdir(self.root)
            os.makedirs(folder, exist_ok=True)
            if is_new:
                with suppress(PermissionError):
                    _sync(os.path.dirname(self.root))
        return open(self.path(name), mode)

    def sync(self, name: str) -> None:
        """Makes a file or folder durable, and the folders above it, which hold its name."""
        top = name.partition("/")[0]
        while name:
            _sync(self.path(name))
            name = os.path.dirname(name)
        if top not in self._durable_folders:
            _sync(self.root)
            if top:
                self._durable_folders.add(top)

    @contextmanager
    def _new_file(self, name: str, durable: bool) -> Iterator[BinaryIO]:
        file = self.open(name, "xb")
        try:
            with file:
                yield file
                if durable:
                    # The user of the file, such as a Parquet writer, may have closed it already.
                    file.close()
                    _sync(self.path(name))
        except BaseException:
            with suppress(OSError):
                os.unlink(self.path(name))
            raise


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
