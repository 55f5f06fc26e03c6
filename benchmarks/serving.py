"""Measures serving: latency in process, over HTTP and in ONNX Runtime, throughput, freshness, and float16.

python benchmarks/serving.py [float32 | float16]
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import onnxruntime
import torch
import uvloop
import yaml

from ps_trainer import Predictor
from ps_trainer.config import Config
from ps_trainer.metrics.tally import Tally
from ps_trainer.models.build import build_model
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.network import Network
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest, read_chain

SLOTS = [f"C{number}" for number in range(1, 27)]
LIVE_PASSES = 6
LARGE_PASSES = 3  # of a third of the data each, for deltas of a million keys
OF_THE_USER = ["dense", *SLOTS[:13]]  # the columns that a ranking request holds in its context
IS_READY = b"GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n"  # whether every scorer has the dump
CLIENTS, LOAD_SECONDS = 32, 2.0


def settings(folder: Path, dtype: str) -> dict[str, Any]:
    """Under `sync` two runs learn the same weights, so their dumps differ by precision alone."""
    return {
        "output": str(folder / "output"),
        "passes": {"days": "20240101+"},
        "data": {
            "path": str(folder / "data/%Y%m%d/%H"),
            "format": "multislot",
            "columns": ["click", "dense", *SLOTS],
            "label": "click",
            "dense": [{"name": "dense", "size": 13}],
            "sparse": SLOTS,
        },
        "train": {"strategy": "sync"},
        "dump": {"dtype": dtype},
        "retention": {"dumps": 1 + LIVE_PASSES + LARGE_PASSES},
    }


def request(test: dict[str, np.ndarray], rows: int) -> dict[str, list[Any]]:
    return {"dense": test["dense"][:rows].tolist()} | dict(
        zip(SLOTS, test["ids"][:rows].T.tolist(), strict=True)
    )


def deliver(folder: Path, hour: int, files: list[Path]) -> None:
    partition = folder / f"data/20240101/{hour:02}"
    partition.mkdir(parents=True)
    for file in files:
        (partition / file.name).symlink_to(file)
    (partition / "_SUCCESS").touch()


def wait_for(condition: Callable[[], Any], job: subprocess.Popen[bytes]) -> None:
    while not condition():
        if job.poll() is not None:
            sys.exit(f"the job ended with status {job.returncode}")
        time.sleep(0.01)


def follow_a_job(folder: Path, dtype: str, files: list[Path], probe: Any) -> tuple[Predictor, list[float]]:
    """Trains on most files at once, then on one file a pass. Times each from its marker to a score.

    The large passes come last, and the predictor that is returned has not seen them.
    """
    deliver(folder, 0, files[:-LIVE_PASSES])
    config, donefile = folder / "config.yaml", Donefile(Output(folder / "output"))
    config.write_text(yaml.safe_dump(settings(folder, dtype)))
    job = subprocess.Popen([sys.executable, "-m", "ps_trainer", "train", str(config)])
    try:
        wait_for(lambda: donefile.refresh() and donefile.last.dump, job)
        predictor, seconds = Predictor(folder / "output"), []
        predictor.predict(probe)
        pauses = np.random.default_rng(0).uniform(1, 3, LIVE_PASSES)  # so that markers fall between two polls
        for hour, (file, pause) in enumerate(zip(files[-LIVE_PASSES:], pauses, strict=True), 1):
            time.sleep(pause)
            deliver(folder, hour, [file])
            start = time.perf_counter()
            wait_for(predictor.refresh, job)
            predictor.predict(probe)
            seconds.append(time.perf_counter() - start)
        if dtype == "float32":
            for number in range(LARGE_PASSES):
                deliver(folder, 1 + LIVE_PASSES + number, files[number::LARGE_PASSES])
            last_pass = 1 + LIVE_PASSES + LARGE_PASSES
            wait_for(lambda: donefile.refresh() and donefile.last.dump.pass_.number == last_pass, job)
    finally:
        job.terminate()
        job.wait()
    return predictor, seconds


def dump_sizes(folder: Path) -> str:
    output = Output(folder / "output")
    ref = Donefile(output).last.dump
    assert ref
    base, *deltas = (sum(info.size for info in manifest.files) / 1e6 for manifest in read_chain(output, ref))
    return f"{base:.1f} MB | {median(deltas[:LIVE_PASSES]):.1f} MB"


def latencies(*calls: Callable[[], Any], turns: int = 2000) -> np.ndarray:
    """The median and 99th percentile of each, in ms. They take turns, so that they meet the same noise."""
    seconds = np.empty((turns, len(calls)))
    for turn in seconds:
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call()
            turn[number] = time.perf_counter() - start
    return np.percentile(seconds * 1e3, [50, 99], axis=0).T


def heading(*cells: str) -> str:
    return f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|"


def comparison(what: str, ours: np.ndarray, beside: str, other: np.ndarray) -> str:
    cells = [
        what,
        *(f"{ms:.2f} ms" for ms in ours),
        beside,
        f"{other[0]:.2f} ms",
        f"{ours[0] / other[0]:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def as_dicts(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def in_process(predictor: Predictor, config: Config, rows: list[dict[str, Any]], count: int) -> str:
    """Each call has other rows than the one before, so their keys are not in the processor's cache."""
    requests = cycle([rows[start : start + count] for start in range(0, len(rows), count)])
    network, blank = Network(config, build_model(config.spec)), Batch.blank(Schema.of(config.spec), count)
    inputs = [tensor.numpy() for tensor in (blank.dense, blank.embeddings, blank.lengths, blank.stats)]
    whole, bare = latencies(lambda: predictor.predict(next(requests)), lambda: network.score(*inputs))
    return comparison(f"`predict`, {count} in a list of dicts", whole, "The dense net alone", bare)


def export_to_onnx(folder: Path, predictor: Predictor) -> tuple[onnxruntime.InferenceSession, str]:
    """The predictor's dump in a session of one thread, with the files' size and the time to write them."""
    command = ["export", str(folder / "output"), "--onnx", str(folder / "onnx"), "--at", predictor.dump]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ps_trainer", *command], check=True)
    seconds, size = time.perf_counter() - start, sum(file.stat().st_size for file in folder.glob("onnx/*"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx", options)
    return session, f"{size / 1e6:.1f} MB | {seconds:.1f} s"


def in_onnx_runtime(
    session: onnxruntime.InferenceSession, predictor: Predictor, rows: list[dict[str, Any]], count: int
) -> str:
    """Both start from a list of dicts, so the time includes making the arrays."""

    def score(own: list[dict[str, Any]]) -> np.ndarray:
        ids = {name: np.array([row[name] for row in own], np.uint64).view(np.int64) for name in SLOTS}
        return session.run(None, ids | {"dense": np.array([row["dense"] for row in own], np.float32)})[0]

    assert np.allclose(score(rows), predictor.predict(rows), rtol=0, atol=1e-5)
    requests = [rows[start : start + count] for start in range(0, len(rows), count)]
    turns = cycle(requests), cycle(requests[::-1])
    ours, other = latencies(lambda: score(next(turns[0])), lambda: predictor.predict(next(turns[1])))
    return f"{ours[0]:.2f} ms | {ours[0] / other[0]:.2f}"


def post(body: dict[str, Any], path: str = "/predict") -> bytes:
    text = json.dumps(body).encode()
    start = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    return start + b"Content-Length: %d\r\n\r\n" % len(text) + text


def ask(connection: socket.socket, request: bytes) -> dict[str, Any]:
    """A client that costs next to nothing. It relies on a reply being one flat JSON object."""
    connection.sendall(request)
    reply = b""
    while not reply.endswith(b"}"):
        reply += (piece := connection.recv(1 << 16))
        assert piece, "the server hung up"
    return json.loads(reply.partition(b"\r\n\r\n")[2])


@contextmanager
def running(command: list[str], probe: bytes, processes: int = 0) -> Iterator[tuple[str, int]]:
    """Starts a server, and gives its address once it is ready. With `processes`, once so many score."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    server = subprocess.Popen([sys.executable, "-m", *command, "--port", str(address[1])])
    answered = set()

    def is_ready() -> bool:
        with suppress(ConnectionError), socket.create_connection(address) as connection:
            if "scores" in (reply := ask(connection, probe)) or reply.get("ready"):
                answered.add(reply.get("pid"))
        return len(answered) >= max(processes, 1)

    try:
        wait_for(is_ready, server)
        yield address
    finally:
        server.terminate()
        server.wait()


def ranking(predictor: Predictor, connection: socket.socket, rows: list[dict[str, Any]]) -> str:
    bodies = [
        {
            "context": {name: rows[start][name] for name in OF_THE_USER},
            "rows": [{name: row[name] for name in SLOTS[13:]} for row in rows[start : start + 256]],
        }
        for start in range(0, len(rows), 256)
    ]
    assert np.allclose(ask(connection, post(bodies[0]))["scores"], predictor.predict(**bodies[0]), atol=1e-6)
    requests, calls = cycle(list(map(post, bodies))), cycle(bodies)
    times = latencies(lambda: ask(connection, next(requests)), lambda: predictor.predict(**next(calls)))
    return comparison("HTTP, one user and 256 candidates", times[0], "The same call in process", times[1])


def during_deltas(connection: socket.socket, requests: list[bytes], publish: list[Callable[[], int]]) -> str:
    """One client asks without a pause, from each commit until it is answered from the new dump."""
    turns, quiet, busy, keys, waits = cycle(requests), [], [], [], []

    def timed(into: list[float]) -> str:
        start = time.perf_counter()
        dump = ask(connection, next(turns))["dump"]
        into.append((time.perf_counter() - start) * 1e3)
        return dump

    for commit in publish:
        before = [timed(quiet) for _ in range(2000)][-1]
        keys.append(commit())
        start = time.perf_counter()
        while timed(busy) == before:
            pass
        waits.append(time.perf_counter() - start)
        for _ in range(100):  # the old tables are freed after the switch
            timed(busy)
    tails = [np.percentile(each, 99) for each in (quiet, busy)]
    return (
        f"One row over HTTP, 99th percentile: {tails[0]:.2f} ms when quiet (worst {max(quiet):.1f}), and "
        f"{tails[1]:.2f} ms (worst {max(busy):.1f}) in {len(busy):,} requests during deltas of {min(keys):,} "
        f"keys or more: {tails[1] / tails[0]:.2f} times. Each took up to {max(waits):.2f} s to be served."
    )


def hold_back_large_deltas(folder: Path) -> list[Callable[[], int]]:
    """Takes their records off the donefile. Each function commits one again, and returns its keys."""
    output, path = Output(folder / "output"), folder / "output/donefile.txt"
    deltas = read_chain(output, Donefile(output).last.dump)[-LARGE_PASSES:]
    lines = path.read_bytes().splitlines(keepends=True)
    first = next(at for at, line in enumerate(lines) if deltas[0].folder.encode() in line)
    path.write_bytes(b"".join(lines[:first]))

    def commit(line: bytes, delta: Manifest) -> int:
        assert delta.folder.encode() in line
        with path.open("ab") as file:
            file.write(line)
        return sum(info.count for info in delta.files if info.role == "keys")

    return [partial(commit, *pair) for pair in zip(lines[first:], deltas, strict=False)]


def requests_a_second(address: tuple[str, int], requests: list[bytes]) -> float:
    """Each client keeps its connection, and sends its next request as soon as it has an answer."""
    turns = cycle(requests)

    async def client(seconds: float) -> int:
        reader, writer = await asyncio.open_connection(*address)
        count, end = 0, time.perf_counter() + seconds
        with closing(writer):
            while time.perf_counter() < end:
                writer.write(next(turns))
                assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")
                count += 1
        return count

    async def rate(seconds: float) -> float:
        start = time.perf_counter()
        counts = await asyncio.gather(*(client(seconds) for _ in range(CLIENTS)))
        return sum(counts) / (time.perf_counter() - start)

    uvloop.run(rate(0.3))
    return median(uvloop.run(rate(LOAD_SECONDS)) for _ in range(3))


def fastapi_app() -> Any:
    """What a team would write around `Predictor`. Each of uvicorn's workers has tables of its own."""
    from fastapi import FastAPI

    torch.set_num_threads(1)
    app, predictor = FastAPI(), Predictor(os.environ["PEER_OUTPUT"])

    def in_a_thread(body: dict[str, Any]) -> dict[str, Any]:
        return {"scores": predictor.predict(body["rows"]).tolist(), "pid": os.getpid()}

    async def in_the_loop(body: dict[str, Any]) -> dict[str, Any]:
        return in_a_thread(body)

    app.post("/predict")(in_the_loop if os.environ["PEER_ROUTE"] == "async def" else in_a_thread)
    return app


def over_http(folder: Path, predictor: Predictor, rows: list[dict[str, Any]]) -> Iterator[str]:
    singles, publish = [post({"rows": [row]}) for row in rows], hold_back_large_deltas(folder)
    with running(["ps_trainer", "serve", str(folder / "output")], IS_READY) as address:
        with socket.create_connection(address) as connection:
            yield ranking(predictor, connection, rows)
            yield f"\n{during_deltas(connection, singles, publish)}"
        ours = requests_a_second(address, singles)
    yield heading(f"Single rows from {CLIENTS} clients", "Requests a second", "`serve` over it")
    yield f"| `ps-trainer serve` | {ours:,.0f} | |"
    peer = ["uvicorn", "--app-dir", str(Path(__file__).parent), "--factory", "serving:fastapi_app"]
    cores = len(os.sched_getaffinity(0))
    for route, workers in (("def", cores), ("async def", 1), ("async def", cores)):
        os.environ.update(PEER_OUTPUT=str(folder / "output"), PEER_ROUTE=route)
        with running(
            [*peer, "--log-level", "error", "--workers", str(workers)], singles[0], workers
        ) as address:
            rate = requests_a_second(address, singles)
        yield f"| FastAPI, `{route}`, workers: {workers} | {rate:,.0f} | {ours / rate:.2f} |"


def measure(folder: Path, dtype: str) -> Iterator[str]:
    files = sorted(datasets.training_rows().resolve().glob("part-*"))
    test, tally = dict(np.load(datasets.criteo_like() / "test.npz")), Tally(["click"])
    predictor, seconds = follow_a_job(folder, dtype, files, request(test, 1))
    tally.add(test["y"], predictor.predict(request(test, len(test["y"]))))
    auc, freshness = tally.summary()["auc"], f"{median(seconds):.2f} s | {max(seconds):.2f} s"
    yield heading("Dump", "Base", "Delta", "Held-out AUC", "Marker to score, median", "Worst")
    yield f"| {dtype} | {dump_sizes(folder)} | {auc:.6f} | {freshness} |"

    rows, (session, written) = as_dicts(request(test, 256 * 40)), export_to_onnx(folder, predictor)
    times = " | ".join(in_onnx_runtime(session, predictor, rows, count) for count in (1, 256))
    yield heading("ONNX", "Size", "Export", "One row", "Over `predict`", "256 rows", "Over `predict`")
    yield f"| {dtype} | {written} | {times} |"

    if dtype == "float32":
        config = Config(**settings(folder, dtype))
        yield heading("Request", "Median", "99th percentile", "Beside", "Its median", "Ratio")
        yield from (in_process(predictor, config, rows, count) for count in (1, 256))
        yield from over_http(folder, predictor, rows)


def main() -> None:
    torch.set_num_threads(1)
    for dtype in sys.argv[1:] or ("float32", "float16"):
        with tempfile.TemporaryDirectory() as name:
            for line in measure(Path(name), dtype):
                print(line, flush=True)


if __name__ == "__main__":
    main()
