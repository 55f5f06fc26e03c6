"""Reads back, in the background, the snapshots that the job builds on and that serving loads.

A damaged snapshot can be written again as long as the servers still hold the weights.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from ps_trainer.errors import DamageError, Failure, OutageError
from ps_trainer.outages import single_attempt
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import read_bytes, read_manifest

T = TypeVar("T")

SHARE_OF_TIME = 0.05
# A commit has its own snapshots checked. A round over all that are in use starts with each hour of data, and
# otherwise after a pause that grows with their bytes.
IDLE_SECONDS, IDLE_BYTES_PER_SECOND = 10.0, 1e6
READ_PAUSES = (0, 1, 4)  # in seconds, before each attempt, so that a store that throttles can recover


class Checker:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.damaged: frozenset[str] = frozenset()
        """The paths of the snapshots that were found damaged."""
        self._in_use: dict[str, Ref] = {}
        self._on_damage: Callable[[str], None] = lambda _: None
        self._changed, self._ending = threading.Event(), threading.Event()

    @property
    def has_damage(self) -> bool:
        """Whether a snapshot that is still in use is damaged."""
        return not self.damaged.isdisjoint(self._in_use)

    def watch(self, in_use: dict[str, Ref]) -> None:
        """Sets the snapshots to check. Call it before retention runs, or a removed one would look damaged."""
        self._in_use = in_use
        self._changed.set()

    @contextmanager
    def running(self, on_damage: Callable[[str], None]) -> Iterator[None]:
        self._on_damage = on_damage
        threading.Thread(target=self._keep_checking, name="checker", daemon=True).start()
        try:
            yield
        finally:  # The thread is not joined, since a store that does not answer must not hold up the end.
            self._ending.set()
            self._changed.set()

    @single_attempt()
    def check_all(self) -> None:
        with suppress(Failure):  # All is committed, so a store that is away is no reason to fail.
            deque(self._read_files(self._in_use), 0)

    @single_attempt()
    def _keep_checking(self) -> None:
        checked: set[str] = set()  # in this round
        hour, next_round = 0, 0.0
        while not self._ending.is_set():
            self._changed.clear()
            in_use, began, total = self._in_use, time.monotonic(), 0
            latest = max((ref.pass_.end // 60 for ref in in_use.values()), default=0)
            if is_new_round := latest != hour or began >= next_round:
                checked, hour = set(), latest
            with suppress(Failure):  # The store is away, which the next commit will wait for.
                for size in self._read_files({path: in_use[path] for path in in_use if path not in checked}):
                    if self._ending.wait((time.monotonic() - began) * (1 / SHARE_OF_TIME - 1)):
                        return
                    began, total = time.monotonic(), total + size
                checked.update(in_use)
            if is_new_round:
                next_round = time.monotonic() + max(IDLE_SECONDS, total / IDLE_BYTES_PER_SECOND)
            self._changed.wait(next_round - time.monotonic())

    def _read_files(self, snapshots: dict[str, Ref]) -> Iterator[int]:
        """Yields each file's size once it is checked."""
        for path, ref in snapshots.items():
            if path in self.damaged or path not in self._in_use:
                continue
            try:
                for info in self._read(path, partial(read_manifest, self._output, ref)).files:
                    if self._output.disk:
                        self._output.disk.drop_from_cache(f"{path}/{info.name}")
                    self._read(path, partial(read_bytes, self._output, path, info))
                    yield info.size
            except DamageError as error:
                is_current = self._in_use.get(path) == ref  # or else it was removed or rewritten meanwhile
                if is_current and path not in self.damaged and not self._ending.is_set():
                    self.damaged |= {path}
                    self._on_damage(str(error))

    def _read(self, folder: str, read: Callable[[], T]) -> T:
        """A read that keeps failing while the store answers others is damage, such as a bad sector."""
        for pause in READ_PAUSES:
            time.sleep(pause)
            with suppress(OutageError):
                return read()
            self._output.list(folder)
        raise DamageError(f"a file in {self._output.path(folder)} is damaged: reading it keeps failing")
