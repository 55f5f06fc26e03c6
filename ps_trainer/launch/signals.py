"""How a supervisor receives SIGTERM, Ctrl-C and Ctrl-Z."""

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


@contextmanager
def signal_socket() -> Iterator[socket.socket]:
    """A socket on which each signal arrives as one byte, so that one wait covers signals and messages."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    before = signal.set_wakeup_fd(writer.fileno())
    with reader, writer, handling((*STOP_SIGNALS, signal.SIGTSTP), lambda _: None):
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(before)
