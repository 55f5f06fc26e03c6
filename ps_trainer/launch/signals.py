"""SIGTERM, Ctrl-C and Ctrl-Z, as a supervisor takes them."""

import signal
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class SignalQueue:
    """Turns signals into something that a selector can wait for."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        before = signal.set_wakeup_fd(self._writer.fileno())
        try:
            with handling((*STOP_SIGNALS, signal.SIGTSTP), lambda _: None):
                yield
        finally:
            signal.set_wakeup_fd(before)

    def take(self) -> list[int]:
        return list(self._reader.recv(64))

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
