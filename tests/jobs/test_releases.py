"""`pin` and `rollback` beside a running job."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from numpy.testing import assert_allclose

from ps_trainer import Predictor
from ps_trainer.store.requests import pending, submit
from ps_trainer.store.rollback import Rollback
from tests.jobs.faults import STEP, pause_for_saves, wrap
from tests.jobs.harness import assert_identical
from tests.serving.http.running import RunningServer
from tests.waiting import wait_until

ROWS = [{"price": 0.5, "user": user, "item": user % 40, "tags": "1|2"} for user in range(8)]


def add_country(columns):
    columns["country"] = [user % 3 for user in columns["user"]]


def test_steady_requests_are_all_answered_by_the_dump_that_they_name(site):
    site.settings |= {"passes.days": "20240101+3", "retention.dumps": 1, "retention.checkpoints": 9}
    site.write_pass(0, 200, edit=add_country)
    job, output, expected, replies = site.start(), site.folder / "output", {}, []

    def note_latest_dump(name):
        """Waits for it, and keeps its scores, since retention may remove it."""
        wait_until(lambda: site.records and str(site.records[-1].dump.pass_) == name, f"{name} is published")
        expected.setdefault(name, []).append(Predictor(output, at=name).predict(ROWS))

    def train(index):
        site.write_pass(index, 200, edit=add_country)
        note_latest_dump(f"202401{index // 4 + 1:02}/{index % 4 + 1}")

    def served_since(count):
        return {reply["dump"] for _, reply in replies[count:]}

    def await_served(name):
        wait_until(lambda: served_since(-20) == {name}, f"{name} is served")

    def keep_calling():
        while not ending.wait(0.01):
            replies.append(server.call("/predict", {"rows": ROWS}))

    note_latest_dump("20240101/1")
    ending = threading.Event()
    with closing(RunningServer(output, site.folder / "serve.log")) as server, ThreadPoolExecutor(1) as thread:
        server.wait_for_log("serving the dump of")
        calling = thread.submit(keep_calling)
        try:
            train(1)
            await_served("20240101/2")
            assert "00:00 to 06:00 on 2024-01-01 (UTC)" in site.command("pin", "output", "20240101/1")
            await_served("20240101/1")
            pinned_at = len(replies)
            for index in 2, 3, 4:  # the day ends with a base, so only the pin keeps the first dump
                train(index)
            assert Predictor(output).dump == "20240101/1" and served_since(pinned_at) == {"20240101/1"}
            assert "20240101/1, which is pinned" in site.command("status", "output")
            site.command("pin", "output", "--release")
            await_served("20240102/1")

            for index in 2, 3, 4:
                (site.partition(index) / "_SUCCESS").unlink()
            printed = site.command("rollback", "output", "--to", "20240101/2")
            assert "06:00 to 12:00" in printed and "The job trains the later passes again" in printed
            note_latest_dump("20240101/2")
            await_served("20240101/2")
            assert job.process.is_alive() and "restart" not in job.console

            job.process.terminate()
            job.wait(143)
            site.settings["data.sparse"] += ["country"]
            (site.partition(2) / "_SUCCESS").touch()
            site.start()
            note_latest_dump("20240101/3")
            await_served("20240101/3")
            assert any("lacking" in name for name in server.metrics())
        finally:
            ending.set()
        calling.result()
    assert {status for status, _ in replies} == {200}
    for dump, *scores in {(reply["dump"], *reply["scores"]) for _, reply in replies}:
        assert_allclose(scores, min(expected[dump], key=lambda each: np.abs(each - scores).max()), atol=1e-6)


def test_a_rollback_interrupts_a_pass_and_gives_the_model_that_it_gives_a_stopped_job(sites):
    running, stopped = sites(), sites()
    for site in running, stopped:
        site.settings["train.strategy"] = "sync"
        site.write_days(1, 640)
    steps, answers = [], []

    def in_the_fourth_pass(original, client, push, pull):
        if push and push.update and len(running.records) == 3:
            steps.append(push)
            if len(steps) == 2:
                answers.append(thread.submit(submit, running.output, Rollback("20240101/1", ("20240101/2",))))
                wait_until(lambda: watchers[0].has_arrived)
        return original(client, push, pull)

    def note_watcher(original, watcher):
        watchers.append(watcher)
        return original(watcher)

    watchers = []
    with ThreadPoolExecutor(1) as thread:
        running.train(
            pause_for_saves,
            lambda: wrap(STEP, in_the_fourth_pass),
            lambda: wrap("passes.requests:RequestWatcher.running", note_watcher),
        )
    assert answers[0].result().startswith("Rolled back to 20240101/1") and len(steps) < 10
    assert [record.kind for record in running.records] == ["pass"] * 3 + ["rollback"] + ["pass"] * 3
    running.forget(1)
    running.assert_each_row_trained_once()

    stopped.settings["retention.checkpoints"] = 4
    stopped.train()
    stopped.command("rollback", "output", "--to", "20240101/1", "--skip", "20240101/2")
    stopped.train()
    assert_identical(running.state(), stopped.state())


def test_the_next_job_finishes_the_rollback_of_a_command_that_was_killed(site):
    site.write_days(1, 64)
    site.train()
    fault = site.fault("ps_trainer.store.rollback:publish", after=True)
    site.command(
        "rollback", "output", "--to", "20240101/2", "--skip", "20240101/3", patches=[fault], expect=-9
    )
    assert fault.fired and pending(site.output) and site.records[-1].kind == "pass"
    assert "Rolled back to 20240101/2" in site.train()
    site.forget(2)
    site.assert_each_row_trained_once()
    assert not pending(site.output)
