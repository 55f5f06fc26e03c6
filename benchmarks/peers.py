"""What we are measured against: PaddlePaddle, TorchRec, an empty RPC call, and `import torch`."""

import json
import os
import socket
import subprocess
import sys
import time
import warnings
from functools import cache
from pathlib import Path
from statistics import median

from datasets import criteo_like, once
from live_job import WORK

HERE = Path(__file__).parent
PADDLE_THREADS = (4, 8, 12, 24)


def paddle(hidden: tuple[int, ...], *, checkpoint: bool = False) -> dict[str, float]:
    return _run_paddle(hidden, best_paddle_threads(hidden), checkpoint)


@cache
def best_paddle_threads(hidden: tuple[int, ...]) -> int:
    return max(PADDLE_THREADS, key=lambda threads: _run_paddle(hidden, threads, False)["rows_per_second"])


def _run_paddle(hidden: tuple[int, ...], threads: int, checkpoint: bool) -> dict[str, float]:
    command = [_paddle_python(), HERE / "paddle_ps.py", criteo_like(), "--threads", str(threads)]
    command += ["--hidden", *map(str, hidden), *["--checkpoint"] * checkpoint]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _paddle_python() -> Path:
    folder = WORK / "paddle"
    if not (folder / ".made").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qr", HERE / "paddle-requirements.txt"], check=True)
        (folder / ".made").touch()
    return folder / "bin/python"


def torchrec(hidden: tuple[int, ...]) -> dict[str, float]:
    return _run_torchrec(hidden, *best_torchrec_options(hidden))


@cache
def best_torchrec_options(hidden: tuple[int, ...]) -> tuple[str, ...]:
    """Tries one thread and all of them, in float32 and in bf16, on a sixth of the rows."""
    threads = [("--threads", str(count)) for count in {1, len(os.sched_getaffinity(0))}]
    tried = threads + [(*each, "--bf16") for each in threads]
    return max(tried, key=lambda each: _run_torchrec(hidden, *each, "--batches", "400")["rows_per_second"])


def _run_torchrec(hidden: tuple[int, ...], *options: str) -> dict[str, float]:
    def install(folder: Path) -> None:
        command = ["install", "-q", "--no-deps", "--target", folder, "-r", HERE / "torchrec-requirements.txt"]
        subprocess.run([sys.executable, "-m", "pip", *command], check=True)

    return in_process("torchrec", hidden, *options, PYTHONPATH=str(once("torchrec", install)))


def in_process(tables: str, hidden: tuple[int, ...], *options: str, **variables: str) -> dict[str, float]:
    command = [
        sys.executable,
        HERE / "in_process.py",
        criteo_like(),
        tables,
        *options,
        "--hidden",
        *map(str, hidden),
    ]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | variables).stdout
    )


def import_torch_seconds() -> float:
    started = time.time()
    command = [sys.executable, "-c", "import time, torch; print(time.time())"]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) - started


def round_trip_seconds() -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    other = subprocess.Popen([sys.executable, __file__, "1", str(port)])
    seconds = float(
        subprocess.run([sys.executable, __file__, "0", str(port)], check=True, stdout=subprocess.PIPE).stdout
    )
    other.wait()
    return seconds


def _time_rpc(rank: int, port: int) -> None:
    """Plain torch RPC, over the transport that the trainer uses."""
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")  # torch warns of its own calls
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=4, init_method=f"tcp://127.0.0.1:{port}", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        times = []
        for _ in range(3000):
            started = time.perf_counter()
            rpc.rpc_sync("1", os.getpid)
            times.append(time.perf_counter() - started)
        print(median(times))
    rpc.shutdown()


if __name__ == "__main__":
    _time_rpc(*map(int, sys.argv[1:]))
