"""Kills and freezes the processes of real jobs at random, and checks that every row was trained exactly once.

    python benchmarks/chaos.py [--faults 200] [--seed 0] [--strategies async sync]

The seed fixes the data, the faults and the pauses between them; where each one lands is up to the scheduler.
"""

import argparse
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import numpy as np
import psutil
import pyarrow.dataset
from live_job import LiveJob, wait_until

from ps_trainer.config import Config
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows
from ps_trainer.store.snapshot import read_chain
from ps_trainer.strategies import STRATEGIES
from ps_trainer.table.shard import Tables

FAULTS = ("kill worker", "kill server", "kill job", "freeze worker", "freeze server", "freeze job")
ROWS_PER_PASS, PASSES_AHEAD = 6000, 12
TIMEOUT_SECONDS, MEAN_PAUSE_SECONDS = 3, 0.6


class Chaos:
    def __init__(self, job: LiveJob, seed: int) -> None:
        self.job, self._data, self._rng = job, np.random.default_rng(seed), random.Random(seed)
        self.ids = np.empty((0, 2), np.int64)  # of every row so far
        self.recoveries: list[float] = []  # seconds from a worker's kill until its replacements have joined
        self.kept_servers = 0

    def strike(self, fault: str) -> None:
        """Waits until the job trains, strikes a moment later, and sees that the fault took effect."""
        processes = self._wait_for_training()
        time.sleep(self._rng.expovariate(1 / MEAN_PAUSE_SECONDS))
        action, target = fault.split()
        if target == "job":
            self._strike_job(action, processes)
            return
        victim = self._rng.choice([each for each in processes if each["role"] == target])
        process, struck = psutil.Process(victim["pid"]), time.monotonic()
        process.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
        wait_until(lambda: not process.is_running(), 0.02)
        replaced = self._wait_for_training(without=victim)
        if fault == "kill worker":
            self.recoveries.append(time.monotonic() - struck)
            self.kept_servers += replaced[:2] == processes[:2]

    def check(self) -> None:
        job, output = self.job, Output(self.job.output)
        job.wait()
        job.process.terminate()
        assert job.process.wait() == 143, job.console.read_text()[-3000:]
        assert [each["rows"] for each in job.passes()] == [ROWS_PER_PASS] * job.fed, "a pass's rows differ"
        chain = read_chain(output, Donefile(output).last.checkpoint)
        tables = Tables(Config.model_validate(chain[-1].config))
        load_rows(output, chain, tables)
        for number, column in enumerate(self.ids.T):
            keys = np.sort(tables[0].records[tables[0].records["table"] == number], order="id")
            ids, counts = np.unique(column, return_counts=True)
            assert np.array_equal(keys["id"], ids), "the keys differ from the ids in the data"
            assert np.array_equal(keys["shows"], counts), "shows differ from the counts in the data"
        rows = pyarrow.dataset.dataset(job.output / "predictions").to_table(["row"])["row"].cast("int64")
        assert np.array_equal(np.sort(rows), np.arange(len(self.ids))), "predictions are lost or repeated"

    def _strike_job(self, action: str, processes: list[dict]) -> None:
        supervisor = psutil.Process(self.job.process.pid)
        family = [supervisor, *supervisor.children()]
        if action == "freeze":
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for process in family:
                    process.send_signal(number)
                time.sleep(TIMEOUT_SECONDS + 1 if number == signal.SIGSTOP else 0)
            return
        self.job.kill()
        wait_until(lambda: not any(map(_is_alive, family)), 0.02)
        self.job.start()
        self._wait_for_training(without=processes[0])

    def _wait_for_training(self, without: dict | None = None) -> list[dict]:
        def training() -> list[dict] | None:
            assert self.job.process.poll() is None, self.job.console.read_text()[-3000:]
            status = self.job.status(None)
            while self.job.fed < len(status["passes"]) + PASSES_AHEAD:
                self._add_pass()
            processes = status["processes"]
            return processes if status["state"] == "running" and without not in processes else None

        return wait_until(training, 0.05, 120)

    def _add_pass(self) -> None:
        ids = self._data.zipf(1.3, (ROWS_PER_PASS, 2)) % 100_000
        clicks = self._data.random(ROWS_PER_PASS) < 0.2 + 0.4 * (ids[:, 0] % 2)
        rows = np.column_stack([np.arange(ROWS_PER_PASS) + len(self.ids), clicks, ids])
        self.job.add_pass(text="row,click,user,item\n" + "".join(f"{a},{b},{c},{d}\n" for a, b, c, d in rows))
        self.ids = np.concatenate([self.ids, ids])


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def survive(strategy: str, faults: list[str], seed: int) -> Chaos:
    settings = {
        "data.sparse": ["user", "item"],
        "data.keep": ["row"],
        "data.split_mb": 0.02,
        "passes.minutes": 60,
        "passes.checkpoint_every": 2,
        "passes.checkpoint_steps": 40,
        "passes.dump_every": 1,
        "passes.save_predictions": True,
        "train": {"strategy": strategy, "batch_size": 64, "push_num": 5, "merge_steps": 2},
        "cluster": {"servers": 2, "workers": 3, "timeout_seconds": TIMEOUT_SECONDS, "max_restarts": 100},
    }
    with LiveJob(settings) as job:
        job.start()
        job.wait()
        chaos = Chaos(job, seed)
        for fault in faults:
            chaos.strike(fault)
        chaos.check()
    return chaos


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    for strategy in arguments.strategies:
        faults = rng.choices(FAULTS, (6, 4, 2, 1, 1, 1), k=arguments.faults // len(arguments.strategies))
        chaos = survive(strategy, faults, arguments.seed)
        print(f"{strategy}: exact over {len(chaos.ids):,} rows after {dict(Counter(faults))}")
        if times := chaos.recoveries:
            print(
                f"  a killed worker was replaced in {median(times):.2f} s, at worst {max(times):.2f} s; "
                f"the servers stayed {chaos.kept_servers} of {len(times)} times",
                flush=True,
            )


if __name__ == "__main__":
    main()
