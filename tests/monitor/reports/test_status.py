import json
import os
import subprocess
import sys
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from ps_trainer.cli import main
from ps_trainer.clock import Pass, to_minute
from ps_trainer.errors import UserError
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.monitor.reports.screen import screen
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.donefile import Ref
from ps_trainer.store.lease import Lease
from tests.monitor.jobs import METRICS, NO_METRICS, commit, configure, hour, summary
from tests.waiting import wait_until

WAITING_JOB = """
import os, sys, time
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from tests.monitor.jobs import configure

output = Output(sys.argv[1])
with Lease(output, "job", os.getpid()):
    monitor = Monitor(configure(output.url), output, "job")
    monitor.processes([{"role": "server", "index": 0, "host": "a", "pid": os.getpid()}])
    monitor.waiting("data/20240101/00/_SUCCESS", time.time())
    sys.stdin.read()
"""


@pytest.fixture
def run_status(output, monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["ps-trainer", "status", output.url, *options])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code or 0, *capsys.readouterr()

    return run


def test_a_killed_job_is_not_shown_as_running(output, pytestconfig):
    command = [sys.executable, "-c", WAITING_JOB, output.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=pytestconfig.rootpath) as job:
        wait_until(lambda: output.exists("logs/state.json") and read_status(output)["state"] == "waiting")
        status = read_status(output)
        assert status["processes"][0]["pid"] == job.pid
        assert "waiting for data/20240101/00/_SUCCESS since" in screen(status)
        job.kill()
    status = read_status(output)
    assert (status["state"], status["processes"]) == ("failed", [])
    assert "was killed" in screen(status)


@pytest.mark.parametrize("where", ["output", "remote"])
def test_uncommitted_passes_show_only_while_the_job_runs(where, request):
    output = request.getfixturevalue(where)
    commit(output, [summary(hour(index)) for index in range(5)], through=hour(2))
    with Lease(output, "job", os.getpid()):
        monitor = Monitor(configure(output.url), output, "job")
        running = read_status(output, limit=2)
        monitor.close("stopped")
    stopped = read_status(output, limit=2)
    assert (running["state"], [each["pass"] for each in running["passes"]]) == ("running", [4, 5])
    assert (stopped["state"], [each["pass"] for each in stopped["passes"]]) == ("stopped", [2, 3])
    assert stopped["checkpoint"] == stopped["dump"] == {"day": "20240101", "pass": 3}


def test_the_command_lists_a_thousand_passes_or_all_and_loads_nothing_heavy(output, run_status):
    commit(output, [summary(hour(index)) for index in range(1005)], through=hour(1004))
    command = [sys.executable, "-X", "importtime", "-m", "ps_trainer", "status", output.url, "--json"]
    last = subprocess.run(command, capture_output=True, text=True)
    assert len(json.loads(last.stdout)["passes"]) == 1000
    assert len(json.loads(run_status("--json", "--all")[1])["passes"]) == 1005
    imported = {line.rpartition("|")[2].strip() for line in last.stderr.splitlines()}
    assert "ps_trainer.monitor.reports.status" in imported
    assert not imported & {"torch", "numba", "pyarrow", "matplotlib"}


def test_max_lag_goes_by_the_clock_of_the_job(output, run_status):
    now_in_tokyo = to_minute(datetime.now(ZoneInfo("Asia/Tokyo")).replace(tzinfo=None))
    last = Pass(now_in_tokyo - 91, now_in_tokyo - 90, 1)
    commit(output, [summary(last)], through=last)
    Monitor(configure(output.url, "Asia/Tokyo"), output, "job").close("stopped")
    assert run_status("--max-lag", "120")[0] == 0
    status, printed, errors = run_status("--max-lag", "60", "--json")
    assert status == 1 and "more than --max-lag 60" in errors
    assert 90 <= json.loads(printed)["lag_minutes"] < 120


def test_a_folder_that_is_no_output_is_refused(output):
    with pytest.raises(UserError, match="holds no donefile"):
        read_status(output)
    assert not os.path.exists(output.url)


def test_the_screen_says_why_a_pass_was_held_or_skipped_even_without_the_logs(output):
    passes = [
        summary(hour(0), bad_rows=3),
        summary(hour(1), **NO_METRICS, skipped="AUC 0.31 is under [bold]0.6", published=False),
        summary(hour(2), held="the scores are constant", published=False),
    ]
    commit(output, passes, through=hour(2), dump=Ref("inference/a", "0", hour(0)))
    text = screen(read_status(output))
    assert "the dump of 20240101/1" in text
    assert "20240101/3 is held back: the scores are constant" in text
    assert "skip of 20240101/2: AUC 0.31 is under [bold]0.6" in text
    assert "3 bad rows in 20240101/1" in text


def test_what_repeats_with_every_pass_does_not_hide_a_restart(output):
    commit(output, [summary(hour(i), held=f"AUC is 0.{i}", bad_rows=2) for i in range(9)], through=hour(8))
    monitor = Monitor(configure(output.url), output, "job")
    monitor.event("restart", "worker 0 died")
    for index in range(9):
        monitor.event("hold", f"AUC is 0.{index}", hour(index))
    monitor.close("stopped")
    assert [line.split("  ")[1] for line in screen(read_status(output)).splitlines()[-3:]] == [
        "18 bad rows in 9 passes, the last of them 20240101/9",
        "hold of 20240101/9, and of 8 passes before it: AUC is 0.8",
        "restart: worker 0 died",
    ]


def test_a_rollback_by_hand_is_shown(output):
    passes = [summary(hour(index)) for index in range(4)]
    commit(output, passes, through=hour(1), kind="rollback", reason="by hand", lr_factor=0.5)
    text = screen(read_status(output))
    assert "the last went to 20240101/2: by hand; learning rates are scaled by 0.5" in text
    assert "20240101/3" not in text


def test_the_trend_weighs_passes_by_their_rows(output):
    passes = [summary(hour(i), rows=(100, 300)[i % 2], auc=(0.5, 0.9)[i % 2]) for i in range(8)]
    commit(output, passes, through=hour(7))
    rows = [line.split() for line in screen(read_status(output)).splitlines()]
    assert ["auc", *["0.8000"] * 4] in rows
    assert ["pred/actual", *["1.10"] * 4] in rows


def test_a_long_run_fits_one_screen_with_a_trend_by_day(output):
    passes = [summary(hour(index), bad_rows=1) for index in range(240)]
    for day, last in enumerate(passes[23::24]):
        last["day_metrics"] = {**METRICS, "auc": 0.7 + day / 100}
    commit(output, passes, through=hour(239))
    lines = screen(read_status(output)).splitlines()
    assert len(lines) <= 24
    assert ["auc", *(f"0.7{day}00" for day in range(3, 10))] in [line.split() for line in lines]


def test_a_brief_status_keeps_slices_and_features_for_the_latest_passes_and_for_days(output):
    sliced = METRICS | {"slices": {"country": {"de": METRICS}}}
    passes = [summary(hour(at), **sliced, holdout=sliced, day_metrics=sliced) for at in range(230)]
    commit(output, [*passes, summary(hour(230), **NO_METRICS)], hour(230))
    brief = read_status(output, None, brief=True)["passes"]
    assert brief[30:230] == passes[30:]
    for each in brief[:30]:
        assert not each["features"] and "slices" not in {*each, *each["holdout"]}
        assert each["day_metrics"] == sliced
