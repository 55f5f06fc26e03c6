"""Saves that are written while the next pass trains."""

import errno
import threading
from dataclasses import dataclass
from pathlib import Path

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.harness import assert_identical
from tests.waiting import wait_until

WRITE = "server.sparse:write_dump_rows"


@dataclass
class HeldWrite:
    """Server 0 writes nothing of its second save until it has applied some pushes of the third pass."""

    marker: Path
    then: object = None  # is called in the writer's thread, while training is held in its turn
    needs_processes: bool = False

    @property
    def fired(self):
        return self.marker.exists()

    def __call__(self):
        pushes, trained, written = [], threading.Event(), threading.Event()

        def apply(original, policy, *args):
            original(policy, *args)
            if policy.task.pass_.number == 3 and not policy.shard.sparse.tables.shard and not self.fired:
                pushes.append(policy)
                if len(pushes) == 3:
                    trained.set()
                    assert written.wait(60)

        def write(original, output, folder, captured, *args):
            if "20240101-0002" not in folder or captured.tables.shard or self.fired:
                return original(output, folder, captured, *args)
            assert trained.wait(60)
            self.marker.touch()
            try:
                files = original(output, folder, captured, *args)
                if self.then:
                    self.then(None)
                return files
            finally:
                written.set()

        faults.wrap(faults.APPLY, apply)
        faults.wrap(WRITE, write)


def prepare(site, **settings):
    site.settings |= {"train.strategy": "sync", "cluster.servers": 2, "model.name": "lr", **settings}
    site.write_days(1, 200, 150)
    return site


def test_what_is_written_during_training_equals_what_is_written_at_rest(sites):
    resting, busy = prepare(sites()), prepare(sites())
    resting.train(faults.pause_for_saves)
    busy.train(HeldWrite(busy.marker()))
    rows = busy.columns(2)
    scores = [Predictor(site.output.url, at="20240101/2").predict(rows) for site in (resting, busy)]
    assert scores[0].tobytes() == scores[1].tobytes()
    assert_identical(*(site.state(site.records[1].checkpoint) for site in (resting, busy)))
    assert [str(record.through) for record in busy.records] == [f"20240101/{n}" for n in (1, 2, 3, 4)]
    assert min(busy.passes("write_seconds")) > 0


def test_a_kill_while_a_save_and_the_next_pass_are_both_under_way_changes_no_bit(sites):
    whole, killed = prepare(sites()), prepare(sites())
    whole.train()
    killed.settings["cluster.max_restarts"] = 0
    killed.train(HeldWrite(killed.marker(), faults.kill_process, needs_processes=True), expect=1)
    assert len(killed.records) == 1
    killed.train()
    assert_identical(whole.state(), killed.state())
    killed.assert_each_row_trained_once()
    killed.command("verify", "output")


def test_a_worker_that_dies_during_a_write_costs_neither_the_save_nor_the_servers(site):
    site.settings |= {"cluster.servers": 2, "model.name": "lr"}
    site.write_days(1, 200, 150)
    run = site.start(fault := DeathDuringWrite(site.marker(), site.marker()))
    console = run.wait()
    assert fault.died.exists() and console.count("restart:") == 1 and "resuming" not in console
    assert len(site.records) == 4
    site.assert_each_row_trained_once()


@dataclass
class DeathDuringWrite:
    """Server 1 is writing its first save from before a worker dies until server 0 has noticed that."""

    died: Path
    noticed: Path

    def __call__(self):
        def step(original, client, *args):
            if Path("output/inference").exists() and client._worker == 0 and not self.died.exists():
                self.died.touch()
                faults.kill_process(None)
            return original(client, *args)

        def write(original, output, folder, captured, *args):
            if captured.tables.shard:
                wait_until(self.noticed.exists)
            return original(output, folder, captured, *args)

        def hold(original, loop, outcome, *args):
            if outcome.pass_.number == 2:
                wait_until(Path("output/inference").exists)
            return original(loop, outcome, *args)

        def form(original, cluster, after=None):
            if after:
                self.noticed.touch()
            return original(cluster, after)

        faults.wrap(faults.STEP, step)
        faults.wrap(WRITE, write)
        faults.wrap("passes.loop:PassLoop._train", hold)
        faults.wrap("passes.execution.cluster:Cluster.form", form)


def test_a_write_that_fails_stops_the_job_within_the_pass_under_way(site):
    prepare(site).write_pass(1, 20_000)
    pushes = []

    def full_disk(original, disk, name, *args, **options):
        if name.startswith("checkpoints/"):
            wait_until(lambda: pushes)
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(disk, name, *args, **options)

    def count(original, policy, *args):
        if policy.task.pass_.number == 2:
            pushes.append(policy.task.number)
        return original(policy, *args)

    console = site.train(
        lambda: faults.wrap("ps_trainer.store.backends.disk:Disk.create", full_disk),
        lambda: faults.wrap(faults.APPLY, count),
        expect=1,
    )
    assert "No space left on device" in console
    assert 0 < len(pushes) < 2 * 20_000 // 32
    assert not site.records
    site.train()
    site.assert_each_row_trained_once()
