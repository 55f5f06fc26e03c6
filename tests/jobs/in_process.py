"""Runs a command in the test's own process. A job's roles are the real ones, on the in-process transport.

Nothing can be killed here. Tests of kills, freezes and signals use real processes.
"""

import io
import logging
import os
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial

import pytest
import torch

from ps_trainer.cli import main
from ps_trainer.launch import roles
from ps_trainer.wire.in_process import InProcess
from ps_trainer.wire.transport import TransportError
from server.service import Server
from tests.jobs import faults
from worker.loop import Worker


class Link:
    """Stands in for server 0's supervisor."""

    address, is_outdated, follows_commit = "127.0.0.1", False, False

    def __init__(self, peers, workers):
        self.job, self.supervisor_pid, self.stopping = secrets.token_hex(8), os.getpid(), faults.stopping
        self._peers, self.workers = peers, list(range(workers))

    def next_generation(self):
        return 1, [], None

    def announce(self, generation, port):
        for transport in self._peers.values():
            transport.join(generation, self.address, port, len(self._peers))

    def joined(self):
        pass

    def committed(self):
        pass

    def lost(self, reason):
        raise AssertionError(f"no process can be lost here: {reason}")


class Closable(InProcess):
    """When a job fails, its other workers may still be stepping or waiting. Closing ends them."""

    def __init__(self, rank, peers):
        super().__init__(rank, peers)
        self._calls, self._closed, self._lock = [], False, threading.Lock()

    def _send(self, peer, packet, timeout, reply):
        with self._lock:
            if self._closed:
                raise TransportError("the job is over")
            super()._send(peer, packet, timeout, reply)
            self._calls = [each for each in self._calls if not each.done()] + [reply]

    def close(self):
        with self._lock:
            self._closed = True

    def fail_calls(self):
        for call in self._calls:
            if not call.done():
                call.set_exception(TransportError("the job is over"))


def run_job(config):
    servers, workers, peers = config.cluster.servers, config.cluster.workers, {}
    lead = InProcess(0, peers)
    for index in range(1, servers):
        InProcess(index, peers).serve(Server(config, index).handlers())
    transports = [Closable(servers + index, peers) for index in range(workers)]
    with ThreadPoolExecutor(workers) as threads:
        for index, transport in enumerate(transports):
            worker = Worker(config, transport, index)
            transport.serve(dict.fromkeys(worker.handlers(), partial(threads.submit, worker.do)))
        try:
            roles.lead(config, Link(peers, workers), lead)
        finally:
            for transport in transports:
                transport.close()
            for transport in transports:
                transport.fail_calls()
    return 143 if faults.stopping.is_set() else 0


def run_command(arguments, folder, patches=()):
    """Returns the exit status and all that was printed."""
    console, log = io.StringIO(), logging.getLogger("ps_trainer")
    torch.set_num_threads(1)
    faults.stopping.clear()
    with (
        pytest.MonkeyPatch.context() as patch,
        chdir(folder),
        redirect_stdout(console),
        redirect_stderr(console),
    ):
        patch.setattr("sys.argv", ["ps-trainer", *map(str, arguments)])
        patch.setattr("ps_trainer.launch.job.run", run_job)
        patch.setattr("ps_trainer.launch.completion.in_child", lambda work, *_: work())
        patch.setattr(faults, "patcher", patch)
        patch.setattr(log, "handlers", [logging.StreamHandler(console)])
        patch.setattr(log, "propagate", False)
        for each in patches:
            each()
        with pytest.raises(SystemExit) as ended:
            try:
                main()
            finally:
                log.setLevel(logging.NOTSET)
                for handler in log.handlers:
                    handler.close()
    return ended.value.code, console.getvalue()
