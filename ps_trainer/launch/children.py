"""Forks, watches and ends child processes. Neither they nor their descendants can outlive the parent."""

import ctypes
import fcntl
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import Any, Self, TypeVar

from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Done, Termination
from ps_trainer.launch.signals import STOP_SIGNALS, signal_socket

Name = TypeVar("Name")


class KillSwitch:
    """Makes the kernel kill a process group as soon as this process closes the switch or dies.

    It is a pipe whose ends both ask for SIGKILL in place of SIGIO, so closing either one fires the other.
    Unlike a parent-death signal it reaches grandchildren, and unlike a watching thread it reaches a
    frozen process.
    """

    def __init__(self, group: int) -> None:
        self._ends = os.pipe()
        if sys.platform == "linux":
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)


class Child:
    """A fork that runs `main` in a process group of its own, with a channel to its parent."""

    def __init__(self, main: Callable[[Channel], None], *, ignores_sigterm: bool = True) -> None:
        near, far = socket.socketpair()
        flush_console()
        # Signals are blocked until the child has replaced the handlers that it inherits.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGTSTP})
        self.pid = os.fork()
        if self.pid == 0:
            try:
                near.close()
                _leave_signals_to_parent(mask, ignores_sigterm)
                if far.recv(1):  # the parent sends a byte once the kill switch is set up
                    main(Channel(far))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        far.close()
        os.setpgid(self.pid, self.pid)
        self._kill_switch = KillSwitch(self.pid)
        self.channel = Channel(near)
        with suppress(OSError):
            near.send(b"!")
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def has_ended(self) -> bool:
        """Whether the child has exited. The channel alone may not tell: a grandchild can keep it open."""
        if self.channel.closed:
            return True
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except AttributeError:  # macOS before Python 3.13
            return False

    def end(self) -> str:
        """Kills the child's process group, and describes how the child ended."""
        self.signal(signal.SIGKILL)
        _, status = os.waitpid(self.pid, 0)
        self.close_descriptors()
        return describe_exit(os.waitstatus_to_exitcode(status))

    def close_descriptors(self) -> None:
        """Later forks call this too, since their copies would keep the kill switch from firing."""
        self.channel.close()
        self._kill_switch.close()


class Children(dict[Name, Child]):
    """The children of a supervising process, by name.

    Within its `with` block, signals to this process are delivered through `wait`. Leaving the block kills
    the children that remain.
    """

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._signals = self._stack.enter_context(signal_socket())
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self.end(self)

    def start(self, name: Name, main: Callable[[Channel], None], *, ignores_sigterm: bool = True) -> Child:
        def run(parent: Channel) -> None:
            for sibling in self.values():
                sibling.close_descriptors()
            main(parent)

        self[name] = Child(run, ignores_sigterm=ignores_sigterm)
        return self[name]

    def wait(self, seconds: float, others: Iterable[Any] = ()) -> tuple[list[Any], list[int]]:
        """Waits for a signal, a child's channel or one of `others`, and reads each channel that is ready.

        Returns the sources that were ready, and the stop signals that arrived.
        """
        sources: list[Any] = [self._signals, *(each.channel for each in self.values()), *others]
        ready: list[Any] = wait(sources, seconds)
        for source in ready:
            if isinstance(source, Channel):
                source.read()
        numbers = self._signals.recv(64) if self._signals in ready else b""
        if signal.SIGTSTP in numbers:  # Ctrl-Z does not reach the children's own process groups
            self.signal(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.signal(signal.SIGCONT)
        return ready, [number for number in numbers if number in STOP_SIGNALS]

    def signal(self, number: int) -> None:
        for child in self.values():
            child.signal(number)

    def end(self, names: Iterable[Name]) -> None:
        """Kills all of these before it waits for any, so that none reports losing another."""
        doomed = [self.pop(name) for name in list(names)]
        for child in doomed:
            child.signal(signal.SIGKILL)
        for child in doomed:
            child.end()


def _leave_signals_to_parent(mask: set[int | signal.Signals], ignores_sigterm: bool) -> None:
    signal.set_wakeup_fd(-1)
    # Slurm and systemd signal every process of a job, whose roles must live on until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if ignores_sigterm else signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTSTP, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with open(os.devnull) as nothing:  # the kernel stops a background group that reads the terminal
        os.dup2(nothing.fileno(), 0)


def in_child(work: Callable[[], Any], seconds: float, what: str, *, exit_handlers: bool = False) -> Any:
    """Runs `work` in a short-lived fork, and returns its Message or raises its failure.

    The threads, sockets and libraries that `work` leaves behind end with the fork, so the caller stays safe
    to fork again. With `exit_handlers` the fork ends through C's `exit`, where some libraries clean up.
    """

    def main(parent: Channel) -> None:
        try:
            parent.send(work() or Done())
        except Exception as error:
            parent.send(Termination.of(error, what))
        if exit_handlers:
            ctypes.CDLL(None).exit(0)

    child = Child(main)
    try:
        reply = child.channel.receive(seconds)
        died = child.channel.closed
        if reply and exit_handlers:
            child.channel.receive(seconds)  # returns when the fork has exited
    finally:
        how = child.end()
    if reply is None:
        raise Failure(f"{what} {how}" if died else f"{what} did not finish within {seconds:g} seconds")
    if isinstance(reply, Termination):
        raise reply.exception()
    return reply


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def flush_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
