"""Reads back, in the background, the snapshots that the job builds on and that serving loads.

Damage that is found while the servers still hold the weights costs nothing, since they can be saved again.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ps_trainer.errors import DamageError, Failure
from ps_trainer.outages import single_attempt
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import read_bytes, read_manifest

SHARE_OF_TIME = 0.05
IDLE_SECONDS = 10.0  # between two rounds, if nothing is committed meanwhile


class Checker:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.damaged: frozenset[str] = frozenset()
        """The paths of the snapshots that were found damaged."""
        self._in_use: dict[str, Ref] = {}
        self._on_damage: Callable[[str], None] = lambda _: None
        self._changed, self._ending = threading.Event(), threading.Event()

    def watch(self, in_use: dict[str, Ref]) -> None:
        """Sets the snapshots to check. Call it before any is removed, or that would pass for damage."""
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

    def check_all(self, on_file: Callable[[], None]) -> None:
        for _ in self._read_files():
            on_file()

    @single_attempt()
    def _keep_checking(self) -> None:
        while not self._ending.is_set():
            self._changed.clear()
            began = time.monotonic()
            with suppress(Failure):  # The store is away, which the next commit will wait for.
                for _ in self._read_files():
                    if self._ending.wait((time.monotonic() - began) * (1 / SHARE_OF_TIME - 1)):
                        return
                    began = time.monotonic()
            self._changed.wait(IDLE_SECONDS)

    def _read_files(self) -> Iterator[None]:
        """Yields after each file."""
        for path, ref in self._in_use.items():
            if path in self.damaged:
                continue
            try:
                for info in read_manifest(self._output, ref).files:
                    if self._output.disk:
                        self._output.disk.drop_from_cache(f"{path}/{info.name}")
                    read_bytes(self._output, path, info)
                    yield
            except DamageError as error:
                if path in self._in_use and path not in self.damaged and not self._ending.is_set():
                    self.damaged |= {path}
                    self._on_damage(str(error))
