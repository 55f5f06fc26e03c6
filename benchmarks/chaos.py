"""Strikes real jobs with random faults, and checks that every row was trained exactly once.

    python benchmarks/chaos.py [--faults 200] [--seed 0] [--setups local hosts s3] [--strategies async sync]
                               [--transport zmq] [--secret]

`local` is a local cluster. In `hosts` each role has a host of its own, and the output a small disk. `s3` has
those hosts, and keeps data and output in S3. The last two need root.

Nothing helps a job but a launcher that starts a rank again, unless it ends with status 0 or 2. The seed fixes
the data, the faults and their order; where each one lands is up to the scheduler.
"""

import argparse
import itertools
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
from live_job import WORK
from testbed.job import SERVERS, WORKERS, Job
from testbed.machines import S3, make_hosts, small_disk, take_all_room

from ps_trainer.errors import Failure
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.folders import MANIFEST
from ps_trainer.store.snapshot import read_chain
from ps_trainer.strategies import STRATEGIES
from tests.launch.stage import write_secret

SETUPS = ("local", "hosts", "s3")
TIMEOUT_SECONDS, STALL_SECONDS, MEAN_PAUSE_SECONDS = 3, 5, 0.25
OVERLAP = 0.3
"""The share of a role's faults after which the next fault does not wait for the job to recover."""

SETTINGS = {
    "passes.checkpoint_every": 2,
    "passes.checkpoint_steps": 10,
    "passes.full_checkpoint_every": 4,
    "passes.dump_every": 1,
    "train.batch_size": 50,
    "train.push_num": 3,
    "train.merge_steps": 2,
    "cluster.timeout_seconds": TIMEOUT_SECONDS,
    "cluster.stall_seconds": STALL_SECONDS,
    "cluster.max_restarts": 100,
}


class Chaos:
    """Each fault returns only once it is seen to have struck."""

    def __init__(self, job: Job, seed: str) -> None:
        self.job, self._rng = job, random.Random(seed)
        self._flipped = ""

    def faults(self) -> dict[str, tuple[int, Callable[[], None]]]:
        """Those that this job can have, each with its weight."""
        faults: dict[str, tuple[int, Callable[[], None]]] = {
            "kill worker": (6, partial(self.strike_role, "worker", signal.SIGKILL)),
            "kill server": (4, partial(self.strike_role, "server", signal.SIGKILL)),
            "freeze worker": (1, partial(self.strike_role, "worker", signal.SIGSTOP)),
            "freeze server": (1, partial(self.strike_role, "server", signal.SIGSTOP)),
            **{f"hang {kind}": (1, partial(self.hang, kind)) for kind in ("model", "reader", "store")},
            "kill job": (1, self.kill_job),
            "freeze job": (1, self.freeze_job),
            "stop job": (1, self.stop_job),
            "flip byte": (3, self.flip_byte),
        }
        if self.job.network:
            faults["remove worker host"] = 2, partial(self.remove_host, range(SERVERS, SERVERS + WORKERS))
            faults["remove server host"] = 2, partial(self.remove_host, range(SERVERS))
            faults["unplug host"] = 2, partial(self.remove_host, range(SERVERS + WORKERS), keeps_running=True)
            faults["add or retire host"] = 2, self.add_or_retire_host
        if self.job.s3:
            faults["cut store off"] = 8, self.cut_store_off
        elif self.job.network:
            faults["fill disk"] = 3, self.fill_disk
            faults["unmount data"] = 2, self.unmount_data
        return faults

    def strike(self, name: str) -> None:
        self.job.feed()
        self.job.pause(self._rng.expovariate(1 / MEAN_PAUSE_SECONDS))
        self.job.note(name)
        self.faults()[name][1]()
        if not (name.endswith(("worker", "server", "byte")) and self._rng.random() < OVERLAP):
            self.job.wait_for_pass()

    def strike_role(self, kind: str, number: signal.Signals) -> None:
        def send() -> psutil.Process | None:
            with suppress(psutil.NoSuchProcess, IndexError):
                victim = self._rng.choice(self.job.roles(kind))
                victim.send_signal(number)
                return victim
            return None

        self.job.wait_for_end([self.job.wait(send, f"a {kind} runs")])

    def hang(self, kind: str) -> None:
        hangs = self.job.expect(r"pid (\d+) hangs")
        (self.job.folder / f"hang-{kind}").touch()
        with suppress(psutil.NoSuchProcess):
            self.job.wait_for_end([psutil.Process(int(self.job.wait(hangs, f"a {kind} hangs")[1]))])

    def kill_job(self) -> None:
        roles = self.job.roles("server") + self.job.roles("worker")
        for run in self.job.ranks.values():
            run.process.kill()
        self.job.wait_for_end(roles)

    def freeze_job(self) -> None:
        supervisors = [psutil.Process(run.process.pid) for run in self._running()]
        family = supervisors + self.job.roles("server") + self.job.roles("worker")
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(STALL_SECONDS + 1 if number == signal.SIGSTOP else 0)

    def stop_job(self) -> None:
        run = self._rng.choice(self._running())
        run.process.terminate()
        self.job.wait(lambda: run.process.exitcode is not None, "the job has stopped")

    def flip_byte(self) -> None:
        """Strikes a snapshot that is in use. The other faults may come before the job has repaired it."""
        self.wait_for_repair()
        self.job.wait(self._try_to_flip, "there are two chains of checkpoints")

    def wait_for_repair(self) -> None:
        output = self.job.output
        self.job.wait(lambda: not (self._flipped and output.exists(self._flipped)), f"{self._flipped} goes")

    def _try_to_flip(self) -> bool:
        output = self.job.output
        donefile = Donefile(output)
        recent = itertools.islice(donefile.checkpoints(), 20)
        if sum(not ref.parent and output.exists(ref.path) for ref in recent) < 2:
            return False
        last = donefile.last
        newest = self._rng.choice([last.dump, last.checkpoint, last.provisional or last.checkpoint])
        with suppress(Failure, FileNotFoundError):  # retention may be quicker
            snapshot = self._rng.choice(read_chain(output, newest))
            name = f"{snapshot.folder}/{self._rng.choice([MANIFEST, *(f.name for f in snapshot.files)])}"
            content = bytearray(output.read(name))
            content[self._rng.randrange(len(content))] ^= 1 << self._rng.randrange(8)
            output.write(name, bytes(content))
            self._flipped = name
            self.job.note(f"flipped a bit in {name}")
            return True
        return False

    def remove_host(self, ranks: range, *, keeps_running: bool = False) -> None:
        """Its cable goes first, so that, as after a power cut, nothing tells the other hosts."""
        job = self.job
        rank = self._rng.choice(ranks)
        job.wait(partial(self._has_role, rank), f"rank {rank} is in the job")
        noticed = job.expect(
            rf"rank {rank} on \w+ has stopped answering|waiting for the server of rank {rank}"
        )
        job.plug(rank, "down")
        if not keeps_running:
            job.ranks.pop(rank).process.kill()
        if rank < SERVERS:
            job.wait(noticed, f"rank {rank} is missed")
        else:
            job.pause(TIMEOUT_SECONDS)
            job.wait_for_pass()
        job.plug(rank, "up")
        if not keeps_running:
            job.launch_rank(rank)
        job.wait(partial(self._has_role, rank), f"rank {rank} is back")

    def add_or_retire_host(self) -> None:
        rank = SERVERS + WORKERS
        if run := self.job.ranks.pop(rank, None):
            with suppress(psutil.NoSuchProcess):
                psutil.Process(run.process.pid).send_signal(signal.SIGHUP)
            run.process.join()
        else:
            joined = self.job.expect(rf"rank {rank} on \w+ has joined")
            self.job.launch_rank(rank)
            self.job.wait(joined, "the new host has joined")

    def cut_store_off(self) -> None:
        """Sometimes a role dies meanwhile, so that its replacement starts without the store."""
        assert self.job.s3
        noticed = self.job.expect("to answer again")
        with self.job.s3.cut_off():
            self.job.wait(noticed, "the job waits for the store")
            if self._rng.random() < OVERLAP:
                self.strike_role(self._rng.choice(["server", "worker"]), signal.SIGKILL)
            self.job.pause(self._rng.uniform(0, 2))

    def unmount_data(self) -> None:
        self.job.feed()
        data = self.job.folder / "data"
        away = data.rename(data.with_name("away"))
        self.job.pause(self._rng.uniform(1, 3), feeding=False)
        away.rename(data)

    def fill_disk(self) -> None:
        ballast, failed = self.job.folder / "output/ballast", self.job.expect("error: .*No space left")
        self.job.wait(lambda: take_all_room(ballast) or failed(), "the job finds the disk full")
        self.job.pause(self._rng.uniform(0, 1.5))
        ballast.unlink()

    def _running(self) -> list:
        return [run for run in self.job.ranks.values() if run.process.is_alive()]

    def _has_role(self, rank: int) -> bool:
        pid = self.job.ranks[rank].process.pid
        with suppress(psutil.NoSuchProcess):
            return any(
                role.ppid() == pid for role in self.job.roles("server" if rank < SERVERS else "worker")
            )
        return False


def survive(job: Job, count: int, seed: str) -> Counter[str]:
    chaos = Chaos(job, seed)
    weights = {name: weight for name, (weight, _) in chaos.faults().items()}
    names = random.Random(seed).choices(list(weights), list(weights.values()), k=count)
    try:
        job.begin()
        for name in names:
            chaos.strike(name)
        chaos.wait_for_repair()
        job.stop_and_check()
    except BaseException:
        print(f"{job.console[-3000:]}\nthe whole console is in {job.folder}")
        raise
    finally:
        job.close()
    return Counter(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=200, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--transport", choices=("rpc", "zmq"), help="on several hosts, zmq needs --secret")
    parser.add_argument("--secret", action="store_true", help="selects zmq")
    arguments = parser.parse_args()
    if arguments.secret and arguments.transport == "rpc":
        parser.error("--transport rpc cannot use --secret")
    runs = list(itertools.product(arguments.setups, arguments.strategies))
    WORK.mkdir(exist_ok=True)
    folder, total = Path(tempfile.mkdtemp(prefix="chaos-", dir=WORK)).resolve(), Counter[str]()
    with ExitStack() as stack:
        network = make_hosts(folder, stack) if set(arguments.setups) != {"local"} else None
        s3 = S3(folder / "s3", stack) if "s3" in arguments.setups else None
        for number, (setup, strategy) in enumerate(runs):
            place, began = folder / f"{setup}-{strategy}", time.monotonic()
            if setup == "hosts":
                stack.enter_context(small_disk(place / "output"))
            job = Job(place, None if setup == "local" else network, s3 if setup == "s3" else None)
            job.settings |= SETTINGS | {"train.strategy": strategy, "cluster.transport": arguments.transport}
            if arguments.secret:
                write_secret(place / "secret")
                job.settings["cluster.secret_file"] = "secret"
            count = len(range(number, arguments.faults, len(runs)))
            total += (struck := survive(job, count, f"{arguments.seed} {place.name}"))
            print(
                f"{setup}, {strategy}: exact over {job.fed * sum(job.file_rows):,} rows after {count} faults "
                f"in {time.monotonic() - began:.0f} s: {dict(struck.most_common())}; "
                f"ranks launched again, by status: {dict(job.relaunches)}",
                flush=True,
            )
    shutil.rmtree(folder)
    print(f"{total.total()} faults in all: {dict(total.most_common())}")


if __name__ == "__main__":
    main()
