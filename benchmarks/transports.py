"""Measures the CPU that one call and its equally large answer cost, both processes together.

    python benchmarks/transports.py [--seconds 0.5] [--rounds 5]

Each call carries one array and is awaited before the next, so the figures include encoding and every wake-up
of a thread. The transports take turns, and a figure is the median of the rounds.
"""

import argparse
import multiprocessing
import os
import secrets
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import numpy as np

from ps_trainer.launch.allocator import keep_freed_memory
from ps_trainer.launch.private_folder import folder_path, private_folder
from ps_trainer.launch.rendezvous.network import LOOPBACK
from ps_trainer.wire.secret import Secret
from ps_trainer.wire.torch_rpc import TorchRpc
from ps_trainer.wire.transport import Transport
from ps_trainer.wire.zeromq.transport import ZeroMq

SIZES = {"1 kB": 1_000, "100 kB": 100_000, "1 MB": 1_000_000}
TIMEOUT = 60

Make = Callable[[int], Transport]


def _answer(make: Make, to_caller: Connection) -> None:
    keep_freed_memory(16)  # as a server does
    transport = make(0)
    transport.serve({np.ndarray: lambda array: array, type(None): lambda _: time.process_time()})
    to_caller.send(port := transport.listen(LOOPBACK))
    transport.join(1, LOOPBACK, port, 2)
    to_caller.recv()


def _call(make: Make, to_answerer: Connection, seconds: float, results: Connection) -> None:
    keep_freed_memory(128)  # as a worker does
    transport, costs = make(1), []
    transport.join(1, LOOPBACK, to_answerer.recv(), 2)

    def cost(array: np.ndarray, seconds: float) -> float:
        before = transport.call(0, None).answer() + time.process_time()
        calls, end = 0, time.monotonic() + seconds
        while time.monotonic() < end:
            transport.call(0, array).answer()
            calls += 1
        return (time.process_time() + transport.call(0, None).answer() - before) / calls

    for size in SIZES.values():
        array = np.ones(size // 4, np.float32)
        cost(array, seconds / 5)
        costs.append(cost(array, seconds))
    results.send(costs)
    to_answerer.recv()


def measure(make: Make, seconds: float) -> list[float]:
    """CPU seconds for a call of each size."""
    forks = multiprocessing.get_context("fork")
    (one, other), (results, report) = forks.Pipe(), forks.Pipe()
    pair = [
        forks.Process(target=_answer, args=(make, one)),
        forks.Process(target=_call, args=(make, other, seconds, report)),
    ]
    for process in pair:
        process.start()
    try:
        assert results.poll(TIMEOUT + 10 * seconds), "the calls did not finish"
        return results.recv()
    finally:
        for process in pair:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each size in each round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, secret = parser.parse_args(), Secret(secrets.token_bytes())
    os.environ.update(TP_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
    with private_folder(folder_path()) as folder:
        makers: dict[str, Make] = {
            "`rpc`": lambda rank: TorchRpc(rank, TIMEOUT),
            "`zmq`, TCP": lambda rank: ZeroMq(rank, TIMEOUT, LOOPBACK),
            "`zmq`, Unix sockets": lambda rank: ZeroMq(rank, TIMEOUT, LOOPBACK, folder),
            "`zmq`, TCP with a secret": lambda rank: ZeroMq(rank, TIMEOUT, LOOPBACK, secret=secret),
        }
        rounds = [
            [measure(make, arguments.seconds) for make in makers.values()] for _ in range(arguments.rounds)
        ]
    costs = np.median(rounds, axis=0)
    print(f"| CPU milliseconds, and their ratio to `rpc` | {' | '.join(SIZES)} |\n|---|{'--:|' * len(SIZES)}")
    for name, row in zip(makers, costs, strict=True):
        cells = (f"{1000 * cost:.2f} ({cost / rpc:.2f})" for cost, rpc in zip(row, costs[0], strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
