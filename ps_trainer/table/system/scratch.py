"""Files on a local disk that have no name, and so vanish with their process however it ends."""

import logging
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from numba import types

from ps_trainer import progress
from ps_trainer.errors import Failure, UserError
from ps_trainer.kernels import kernel

log = logging.getLogger("ps_trainer")

_CACHED_SECONDS = 5e-6  # a read that takes longer has reached the disk
_CAN_ADVISE = hasattr(os, "posix_fadvise")
_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", 0)

_pread: Any = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))
_fadvise: Any = types.ExternalFunction(
    "posix_fadvise", types.intc(types.intc, types.int64, types.int64, types.intc)
)


class Scratch(NamedTuple):
    """A folder for scratch files."""

    path: str
    setting: str  # the name of the setting or option that gave the path, for messages

    def check(self) -> None:
        """Raises if no file can be created in the folder, and warns if the folder is in RAM."""
        os.close(self.open())
        kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
        path = Path(self.path).resolve()
        if next((kinds[each] for each in (path, *path.parents) if each in kinds), "") in ("tmpfs", "ramfs"):
            log.warning(
                "%s: %s lies in memory, so files there free none of it; name a folder on a disk",
                self.setting,
                path,
            )

    def open(self) -> int:
        """The descriptor of a new file."""
        try:
            with tempfile.TemporaryFile(dir=self.path, prefix="ps-trainer-") as file:
                return os.dup(file.fileno())
        except OSError as error:
            raise UserError(
                f"{self.setting}: cannot make a file in {self.path}: {error.strerror}. "
                "Name a folder on a local disk that exists and that this user may write to"
            ) from None

    @contextmanager
    def using(self) -> Iterator[None]:
        try:
            with progress.working():
                yield
        except OSError as error:
            raise Failure(
                f"{self.setting}: cannot keep keys in {self.path}: {error.strerror}. "
                "Make room there or name another folder, and run the same command again"
            ) from None


class ScratchArray:
    """An array in a file. It takes no memory of this process, except the window being read.

    It grows as it is written. Several threads may read at once.
    """

    def __init__(self, scratch: Scratch, dtype: np.dtype) -> None:
        self._scratch, self._dtype, self._file = scratch, dtype, scratch.open()
        weakref.finalize(self, os.close, self._file)
        self._is_cached = False
        with scratch.using():
            if _CAN_ADVISE:
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, start: int, stop: int) -> np.ndarray:
        items = np.empty(stop - start, self._dtype)
        with self._scratch.using():
            if os.preadv(self._file, [_bytes_of(items)], start * self._dtype.itemsize) != items.nbytes:
                raise OSError(0, "a read came back short")
        return items

    def write(self, start: int, items: np.ndarray) -> None:
        rest, offset = _bytes_of(items), start * self._dtype.itemsize
        with self._scratch.using():
            while rest:
                written = os.pwrite(self._file, rest, offset)
                rest, offset = rest[written:], offset + written

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Copies these items, with one system call for each."""
        items = np.empty(len(positions), self._dtype)
        with self._reading(positions):
            done = _read_each(self._file, positions, self._dtype.itemsize, items.ctypes.data)
        for at in range(done, len(positions)):  # `read` raises an error that names the cause
            items[at : at + 1] = self.read(positions[at], positions[at] + 1)
        return items

    def windows(self, positions: np.ndarray, nbytes: int) -> Iterator[tuple[np.ndarray, slice]]:
        """Maps the array, and yields it with successive slices of the sorted `positions` to read from it.

        This is cheaper than `take` if the positions are close. Only `nbytes` stay mapped at a time.
        """
        with self._scratch.using():
            pages = mmap.mmap(self._file, 0, prot=mmap.PROT_READ)
        pages.madvise(mmap.MADV_RANDOM)
        items = np.frombuffer(pages, self._dtype)
        window = positions // (nbytes // self._dtype.itemsize)
        with self._reading(positions):
            for start, stop in pairwise([*np.flatnonzero(np.diff(window, prepend=-1)), len(positions)]):
                yield items, slice(start, stop)
                pages.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def _reading(self, positions: np.ndarray) -> Iterator[None]:
        """Requests read-ahead for all positions if the last reads were slow, so that they overlap."""
        began = time.perf_counter()
        if _CAN_ADVISE and not self._is_cached:
            _ask_for(self._file, positions, self._dtype.itemsize)
        yield
        self._is_cached = time.perf_counter() - began <= len(positions) * _CACHED_SECONDS


def _bytes_of(items: np.ndarray) -> memoryview:
    return items.reshape(-1).view(np.uint8).data


@kernel
def _ask_for(file: int, positions: np.ndarray, size: int) -> None:
    for position in positions:
        _fadvise(file, np.int64(position) * size, size, _WILL_NEED)


@kernel
def _read_each(file: int, positions: np.ndarray, size: int, address: int) -> int:
    """Reads the items at these positions to `address`. Returns how many were read before a failure."""
    for i in range(len(positions)):
        if _pread(file, address + i * size, size, np.int64(positions[i]) * size) != size:
            return i
    return len(positions)
