"""What we are measured against: PaddlePaddle, an empty RPC call, `import torch`, and the dense net alone."""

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

from datasets import criteo_like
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


def in_process(python: str | Path, tables: str, hidden: tuple[int, ...], *options: str) -> dict[str, float]:
    command = [python, HERE / "in_process.py", criteo_like(), tables, "--hidden", *map(str, hidden), *options]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def import_torch_seconds() -> float:
    started = time.time()
    command = [sys.executable, "-c", "import time, torch; print(time.time())"]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) - started


def round_trip_seconds() -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    other = subprocess.Popen([sys.executable, __file__, "rpc", "1", str(port)])
    seconds = _in_own_process("rpc", 0, port)
    other.wait()
    return seconds


def dense_rows_per_second(hidden: tuple[int, ...]) -> float:
    """Forward and backward in plain PyTorch on every core at once, with nothing else to do."""
    command = [sys.executable, __file__, "dense", *map(str, hidden)]
    each = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in os.sched_getaffinity(0)]
    return sum(float(process.communicate()[0]) for process in each)


def _in_own_process(*arguments: object) -> float:
    command = [sys.executable, __file__, *map(str, arguments)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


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


def _time_dense(*hidden: int) -> None:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    sizes = [26 * 9 + 13, *hidden]
    layers = [each for pair in zip(sizes, hidden, strict=False) for each in (nn.Linear(*pair), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Linear(sizes[-1], 1))
    inputs, labels = torch.randn(512, sizes[0], requires_grad=True), torch.rand(512, 1)
    steps, started = 0, time.perf_counter()
    while time.perf_counter() - started < 5:
        loss = nn.functional.binary_cross_entropy_with_logits(net(inputs), labels)
        torch.autograd.grad(loss, [inputs, *net.parameters()])
        steps += 1
    print(512 * steps / (time.perf_counter() - started))


if __name__ == "__main__":
    {"rpc": _time_rpc, "dense": _time_dense}[sys.argv[1]](*map(int, sys.argv[2:]))
