"""Times how long a job of three worker hosts takes to go on without one, and to give it work once it is back.

    python benchmarks/lost_host.py [--strategies async sync]

The settings of `cluster` are the defaults, and each rank is a new process that imports torch. It needs root.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from live_job import WORK
from testbed.job import PASS_LINE, SERVERS, WORKERS, Job
from testbed.machines import make_hosts

from ps_trainer.strategies import STRATEGIES

LOST = SERVERS + 1


def seconds_until(job: Job, condition: Callable[[], Any]) -> float:
    began = time.monotonic()
    job.wait(lambda: job.feed() or condition(), "the job goes on")
    return time.monotonic() - began


def measure(job: Job) -> str:
    """Both times end when a pass is over, which takes a fraction of a second."""

    def all_have_work() -> bool:
        rows = job.status()["passes"][-1]["workers"]["rows"]
        return round(rows["mean"] * WORKERS) == sum(job.file_rows) and rows["min"] > 0

    job.begin()
    went_on = job.expect(rf"(?s)rank {LOST} on \w+ has stopped answering.*{PASS_LINE}")
    job.plug(LOST, "down")
    job.ranks.pop(LOST).process.kill()
    loss = seconds_until(job, went_on)
    joined = job.expect(rf"(?s)rank {LOST} on \w+ has joined.*{PASS_LINE}")
    job.plug(LOST, "up")
    job.launch_rank(LOST)
    back = seconds_until(job, lambda: joined() and all_have_work())
    job.stop_and_check()
    return f"went on {loss:.1f} s after the loss; the host had work {back:.1f} s after its return"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    strategies = parser.parse_args().strategies
    WORK.mkdir(exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=WORK))).resolve()
        network = make_hosts(folder, stack)
        for strategy in strategies:
            job = Job(folder / strategy, network)
            stack.callback(job.close)
            job.settings["train.strategy"], job.forks = strategy, False
            print(f"{strategy}: {measure(job)}", flush=True)


if __name__ == "__main__":
    main()
