"""Child processes that cannot outlive their parent, and whose own children cannot either."""

import ctypes
import fcntl
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ps_trainer.errors import Failure
from ps_trainer.launch.channel import Channel, Done, Termination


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

    def __init__(self, main: Callable[[Channel], None]) -> None:
        near, far = socket.socketpair()
        flush_console()
        # Signals are blocked until the fork ignores them, or it would run its parent's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGTSTP})
        self.pid = os.fork()
        if self.pid == 0:
            try:
                near.close()
                _leave_signals_to_parent(mask)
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
        """Whether the child has exited. Its channel may not show that, if a fork of it keeps it open."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except AttributeError:  # macOS before Python 3.13
            return False

    def end(self) -> str:
        """Kills the child and all that it started, and tells how it ended."""
        self.signal(signal.SIGKILL)
        _, status = os.waitpid(self.pid, 0)
        self.close_descriptors()
        return describe_exit(os.waitstatus_to_exitcode(status))

    def close_descriptors(self) -> None:
        """Each later fork must call this too, or its copies would keep the kill switch from firing."""
        self.channel.close()
        self._kill_switch.close()


def _leave_signals_to_parent(mask: set[int | signal.Signals]) -> None:
    signal.set_wakeup_fd(-1)
    # Slurm and systemd signal every process of a job, and only the supervisor may act on that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTSTP, signal.SIGTTOU):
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
