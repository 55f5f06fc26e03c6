"""Runs a function as rank 0 of a transport, in a process of its own, with a rank 1 that it can call."""

import os
import signal
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress

import numpy as np

from ps_trainer import errors
from ps_trainer.wire.in_process import InProcess
from ps_trainer.wire.messages import Hello
from ps_trainer.wire.secret import Secret
from ps_trainer.wire.torch_rpc import TorchRpc
from ps_trainer.wire.zeromq.transport import ZeroMq
from tests.jobs.harness import processes

SECRET = Secret(b"a" * 32)
TIMEOUT = 60
BETWEEN_PROCESSES = {
    "rpc": ("127.0.0.1", lambda rank, host, folder: TorchRpc(rank, TIMEOUT)),
    "zmq": ("127.0.0.1", lambda rank, host, folder: ZeroMq(rank, TIMEOUT, host)),
    "zmq, Unix sockets": (None, lambda rank, host, folder: ZeroMq(rank, TIMEOUT, host, folder)),
    "zmq, secret, IPv6": ("::1", lambda rank, host, folder: ZeroMq(rank, TIMEOUT, host, secret=SECRET)),
}
KINDS = ["in process", *BETWEEN_PROCESSES]


def serve(transport):
    """Rank 1 sends an array back, and does what a string says."""
    later, barrier = Future(), threading.Barrier(3)

    def fail(name):
        failed = Future()
        failed.set_exception(getattr(errors, name)("a message"))
        return failed

    actions = {
        "answer later": lambda: later,
        "answer now": lambda: later.set_result(7),
        "meet": barrier.wait,
        "divide": lambda: 1 / 0,
        "answer nonsense": lambda: print,
        "call back": lambda: transport.call(0, Hello()).answer(),
    }
    transport.serve({np.ndarray: lambda array: array})
    transport.serve({str: lambda text: actions[text]() if text in actions else fail(text)})


class Pair:
    def __init__(self, kind, folder):
        self.generation, self.pid, self._other = 0, os.getpid(), None
        if kind == "in process":
            peers, self.host = {}, None
            self.transport, self._other = InProcess(0, peers), InProcess(1, peers)
            serve(self._other)
        else:
            self.host, make = BETWEEN_PROCESSES[kind]
            (ports, self._to_peer), (self._joined, joined) = os.pipe(), os.pipe()
            self.pid = os.fork()  # before either transport has threads
            if not self.pid:
                os.close(self._to_peer)
                self._follow(make(1, self.host, folder), ports, joined)
            os.close(joined)
            self.transport = make(0, self.host, folder)
        self.join()

    def join(self):
        self.generation += 1
        port = self.transport.listen(self.host)
        if self._other:
            self._other.join(self.generation, self.host, port, 2)
        else:
            os.write(self._to_peer, b"%d" % port)
        self.transport.join(self.generation, self.host, port, 2)
        if not self._other:
            assert os.read(self._joined, 1)  # rank 1 may still be joining when rank 0 has

    def call(self, request, timeout=None):
        return self.transport.call(1, request, timeout)

    def kill(self):
        if not self._other:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _follow(self, transport, ports, joined):
        try:
            serve(transport)
            while port := os.read(ports, 10):
                self.generation += 1
                transport.join(self.generation, self.host, int(port), 2)
                os.write(joined, b"!")
        finally:
            os._exit(0)


def with_pair(function, kind, folder):
    with ProcessPoolExecutor(1, processes) as pool:
        pool.submit(_lead, function, kind, str(folder)).result()


def _lead(function, kind, folder):
    signal.alarm(2 * TIMEOUT)  # a call that hangs ends the process, and so fails the test
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)
    pair = Pair(kind, ".")  # the whole path may be too long for a socket
    try:
        function(pair)
    finally:
        pair.kill()
