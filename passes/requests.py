"""Notices the requests that commands leave in the output, so that the pass loop can stop for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ps_trainer.errors import Failure
from ps_trainer.outages import single_attempt
from ps_trainer.store.output import Output
from ps_trainer.store.requests import is_rollback_pending, pending, poll_seconds


class Requested(Exception):
    """The pass loop has stopped for a request. No worker is stepping."""


class RequestWatcher:
    def __init__(self, output: Output) -> None:
        self._output, self._ending, self._looking = output, threading.Event(), threading.Lock()
        self.has_arrived = bool(pending(output))
        """Stays true until the end of `handling`, even if the request is taken back."""

    @property
    def has_rollback(self) -> bool:
        return self.has_arrived and is_rollback_pending(self._output)

    @contextmanager
    def running(self) -> Iterator[None]:
        threading.Thread(target=self._keep_looking, name="requests", daemon=True).start()
        try:
            yield
        finally:  # The thread is not joined, since a store that does not answer must not hold up the end.
            self._ending.set()

    @contextmanager
    def handling(self) -> Iterator[None]:
        with self._looking:
            yield
            self.has_arrived = False

    @single_attempt()
    def _keep_looking(self) -> None:
        while not self._ending.wait(poll_seconds(self._output)):
            with suppress(Failure), self._looking:
                if pending(self._output):
                    self.has_arrived = True
