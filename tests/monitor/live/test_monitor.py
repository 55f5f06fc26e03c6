import contextlib
import os
import pty
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ps_trainer.monitor.live.logs import start_logging
from ps_trainer.monitor.live.monitor import Monitor, record_failure
from ps_trainer.monitor.state import JobState
from tests.monitor.jobs import METRICS, configure, hour, summary
from tests.waiting import wait_until


def test_the_state_file_follows_the_job(output):
    monitor = Monitor(configure(output.url, "Asia/Tokyo"), output, "job")
    monitor.waiting("data/20240101/00/_SUCCESS", 12.0)
    wait_until(lambda: JobState.read(output).state == "waiting")
    state = JobState.read(output)
    assert (state.activity, state.since, state.timezone) == ("data/20240101/00/_SUCCESS", 12.0, "Asia/Tokyo")
    monitor.working(hour(0), "training", lambda: (500, 0.25))
    wait_until(lambda: JobState.read(output).progress == {"rows": 500, "share": 0.25})
    assert JobState.read(output).current == {"day": "20240101", "pass": 1}
    monitor.close("stopped")
    assert JobState.read(output).state == "stopped"
    assert "monitor" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("where", ["output", "remote"])
def test_an_old_job_seldom_rewrites_the_state_file_in_a_store_even_a_mounted_one(where, request, monkeypatch):
    output = request.getfixturevalue(where)
    output.can_append, saves = False, []
    monkeypatch.setattr("ps_trainer.monitor.live.monitor.TICK_SECONDS", 0.0001)
    monkeypatch.setattr(Monitor, "_save", lambda _: saves.append(clock.monotonic()))
    progress = []  # A second passes with each frame of the progress bar.
    clock = SimpleNamespace(monotonic=lambda: len(progress), time=time.time)
    for module in ("monitor.live.monitor", "store.pace"):
        monkeypatch.setattr(f"ps_trainer.{module}.time", clock)
    monitor = Monitor(configure(output.url), output, "job")
    monitor.working(hour(0), "training", lambda: progress.append(None) or (len(progress), 0.5))
    wait_until(lambda: len(progress) > 1000)
    monitor.close("stopped")
    assert sum(700 <= moment < 1000 for moment in saves) == 10


def test_events_outlive_a_restart_and_a_flood_of_warnings(output):
    config = configure(output.url)
    first = Monitor(config, output, "job")
    first.event("rollback", "AUC fell", hour(3))
    assert JobState.read(output).events[0]["pass"] == 4  # on disk at once, in case a kill follows
    first.close("stopped")
    second = Monitor(config, output, "another job")
    for number in range(300):
        second.event("warning", f"warning {number}")
    second.close("finished")
    state = JobState.read(output)
    assert [event["text"] for event in state.events[:2]] == ["AUC fell", "warning 200"]
    assert (len(state.events), state.event_counts) == (101, {"rollback": 1, "warning": 300})


def test_a_torn_state_file_does_not_stop_a_start(output):
    output.write("logs/state.json", b'{"version": 1, "jo')
    Monitor(configure(output.url), output, "job").close("finished")
    assert JobState.read(output).state == "finished"


def test_a_state_file_that_cannot_be_written_ends_nothing(output, caplog):
    Path(output.url).mkdir()
    Path(output.path("logs")).write_text("a file in the folder's place")
    monitor = Monitor(configure(output.url), output, "job")
    monitor.event("restart", "worker 0 died")
    assert caplog.text.count("`status` is out of date") == 1
    Path(output.path("logs")).unlink()
    wait_until(lambda: JobState.read(output).events)
    monitor.close("finished")


def test_a_failure_is_recorded_only_by_the_job_that_owns_the_state(output):
    config = configure(output.url)
    record_failure(config, "job", "too early")
    assert not Path(output.url).exists()
    Monitor(config, output, "job").close("stopped")
    record_failure(config, "a refused second job", "the output is taken")
    assert JobState.read(output).state == "stopped"
    record_failure(config, "job", "worker 1 keeps dying")
    assert (JobState.read(output).state, JobState.read(output).error) == ("failed", "worker 1 keeps dying")


def test_the_end_of_a_day_adds_its_pooled_metrics(output, caplog):
    caplog.set_level("INFO", "ps_trainer")
    monitor = Monitor(configure(output.url), output, "job")
    monitor.finished_pass(summary(hour(23), day_metrics={**METRICS, "rows": 50_000, "auc": 0.8}))
    monitor.close("finished")
    assert caplog.messages[1].startswith("20240101 day rows  50,000  auc 0.8000")


def test_a_long_pass_logs_its_progress_where_there_is_no_terminal(output, monkeypatch, capsys):
    monkeypatch.setattr("ps_trainer.monitor.live.monitor.PROGRESS_LINE_SECONDS", 0.1)
    config = configure(output.url)
    start_logging(config, "server-0", console=True)
    monitor = Monitor(config, output, "job")
    monitor.working(hour(0), "training", lambda: (5000, 0.5))
    wait_until(lambda: b"training" in output.read("logs/server-0.log"))
    monitor.close("stopped")
    printed = capsys.readouterr().err
    assert "20240101/1 training  50%  5,000 rows" in printed
    assert "\r" not in printed


def test_a_terminal_shows_a_bar_that_the_line_of_the_pass_replaces(output, monkeypatch):
    reader, writer = pty.openpty()
    shown = bytearray()
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        config = configure(output.url)
        start_logging(config, "server-0", console=True)
        monitor = Monitor(config, output, "job")
        monitor.working(hour(0), "training", lambda: (5000, 0.5))
        while b"[##########----------]  50%" not in shown:
            shown += os.read(reader, 4096)
        monitor.finished_pass(summary(hour(0)))
        monitor.close("finished")
    with open(reader, "rb", buffering=0) as rest, contextlib.suppress(OSError):
        while chunk := rest.read(4096):
            shown += chunk
    left_on_screen = shown.decode().rpartition("\x1b[K")[2]
    assert left_on_screen.rstrip().endswith("checkpoint, dump")
    assert b"#" not in output.read("logs/server-0.log")
