"""An output on a mounted filesystem. Most can append and rename, but a mounted object store cannot."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Literal

from ps_trainer.outages import NO_ROOM, UNSUPPORTED, follows_commit, unmounted

TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.tmp")
"""The name of a file that is still being written."""


class Disk:
    def __init__(self, root: str) -> None:
        self.root = root
        self._durable_folders: set[str] = set()  # Folders in the root whose own names are fsynced already.
        self._left_behind: set[str] = set()  # Files that could be neither finished nor removed.
        self._has_written = False

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def read(self, name: str, start: int = 0) -> bytes:
        with open(self.path(name), "rb", buffering=0) as file:
            file.seek(start)
            return file.readall()

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):  # `os.path.exists` would swallow any error.
            os.stat(self.path(name))
            return True
        self.require_root()
        return False

    def require_root(self) -> None:
        """Raises if the root has vanished under a writer, which must not treat it as empty or recreate it."""
        if (self._has_written or follows_commit()) and not os.path.isdir(self.root):
            raise unmounted()

    def can_append(self) -> bool:
        """Whether the filesystem supports appending and renaming, found by trying both."""
        first, second = _temporary(""), _temporary("")
        try:
            self.create(first, b"1", durable=False)
            try:
                with self.open(first, "ab") as file:
                    file.write(b"2")
                os.replace(self.path(first), self.path(second))
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                return False
            return True
        finally:
            for name in (first, second):
                with suppress(OSError):
                    os.unlink(self.path(name))

    def drop_from_cache(self, name: str) -> None:
        """Makes the next read of a durable file reach the disk, where the system allows that."""
        with suppress(OSError, AttributeError), open(self.path(name), "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def list(self, name: str) -> list[str]:
        return os.listdir(self.path(name))

    def remove(self, name: str) -> None:
        path = self.path(name)
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)

    def write(self, name: str, data: bytes, durable: bool) -> None:
        try:
            with self.open_write(name, durable) as file:
                file.write(data)
        except OSError as error:
            # On a full disk, the lease and the state file can still be rewritten in their existing blocks.
            if durable or error.errno not in NO_ROOM or not self._fits_in_place(name, len(data)):
                raise
            with open(self.path(name), "r+b") as file:
                # Both files are JSON, so padding with spaces keeps them valid until the truncation.
                file.write(data.ljust(os.fstat(file.fileno()).st_size))
                file.truncate(len(data))

    @contextmanager
    def open_write(self, name: str, durable: bool = True) -> Iterator[BinaryIO]:
        temporary = _temporary(folder := os.path.dirname(name))
        with self._new_file(temporary, durable) as file:
            yield file
        try:
            os.replace(self.path(temporary), self.path(name))
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            # A mounted store does not rename, but it shows a file only once that is closed.
            shutil.copyfile(self.path(temporary), self.path(name))
            os.unlink(self.path(temporary))
        if durable:
            self.sync(folder)

    def create(self, name: str, data: bytes, durable: bool) -> None:
        with self._new_file(name, durable) as file:
            file.write(data)

    def open(self, name: str, mode: Literal["ab", "xb"]) -> BinaryIO:
        """Opens a file to write, and makes its folders if they are missing."""
        if not os.path.exists(folder := os.path.dirname(self.path(name))):
            self.require_root()
            is_new = not os.path.isdir(self.root)
            os.makedirs(folder, exist_ok=True)
            if is_new:
                with suppress(PermissionError):
                    _sync(os.path.dirname(self.root))
        self._has_written = True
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

    def _fits_in_place(self, name: str, size: int) -> bool:
        return self.exists(name) and size <= 512 * os.stat(self.path(name)).st_blocks

    @contextmanager
    def _new_file(self, name: str, durable: bool) -> Iterator[BinaryIO]:
        if name in self._left_behind and self.exists(name):
            os.unlink(self.path(name))
        self._left_behind.discard(name)
        file = self.open(name, "xb")
        try:
            with file:
                yield file
                if durable:
                    # The user of the file, such as a Parquet writer, may have closed it already.
                    file.close()
                    _sync(self.path(name))
        except BaseException:
            try:
                os.unlink(self.path(name))
            except OSError:
                self._left_behind.add(name)
            raise


def _temporary(folder: str) -> str:
    return os.path.join(folder, f".{secrets.token_hex(8)}.tmp")


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts have no fsync for folders.
            raise
    finally:
        os.close(descriptor)
