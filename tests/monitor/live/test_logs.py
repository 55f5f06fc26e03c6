import io
import json
import logging
import os
from pathlib import Path

import pytest

from ps_trainer.errors import Failure
from ps_trainer.monitor.live.lines import pass_line
from ps_trainer.monitor.live.logfiles import LocalLog, RemoteLog
from ps_trainer.monitor.live.logs import flush_logs, start_logging
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.monitor.wording import duration
from tests.monitor.jobs import METRICS, NO_METRICS, configure, hour, summary
from tests.waiting import wait_until

log = logging.getLogger("ps_trainer")


def messages(output, name="server-0"):
    lines = output.read(f"logs/{name}.log").decode().splitlines()
    return [line.split("  ", 1)[1] for line in lines if " started as pid " not in line]


def say(handler, *texts, level=logging.INFO):
    for text in texts:
        handler.handle(logging.makeLogRecord({"msg": text, "levelno": level}))


def test_a_pass_is_one_line():
    assert pass_line(summary(hour(2)), regression=False) == (
        "20240101/3   rows   9,000  auc 0.7431  logloss 0.4609  rate 0.200 pred 0.220  "
        "keys 120,000  18k rows/s  checkpoint, dump"
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({**NO_METRICS, "train_seconds": 0.0}, "rows       0  checkpoint, dump"),
        ({**NO_METRICS, "skipped": "AUC fell"}, "rows       0  skipped: AUC fell"),
        ({"auc": None}, "auc -  "),
        ({"held": "AUC fell", "published": False}, "checkpoint, held: AUC fell"),
        ({"left_out": {"bad": 3, "sampled": 2000}}, "left out: 3 bad, 2,000 sampled"),
        ({"missing": ["a", "b"]}, "2 partitions missing"),
        ({"holdout": {**METRICS, "auc": 0.6}}, "holdout auc 0.6000"),
        ({"labels": {"click": METRICS, "buy": {**METRICS, "auc": 0.9}}}, "buy auc 0.9000"),
        ({"actual_rate": 0.00042, "predicted_rate": 0.00051}, "rate 0.00042 pred 0.00051"),
    ],
)
def test_the_line_tells_what_is_unusual(changes, expected):
    assert expected in pass_line(summary(hour(0), **changes), regression=False)


def test_a_regression_shows_its_errors_instead_of_auc():
    line = pass_line(summary(hour(0), auc=None, logloss=None), regression=True)
    assert "rmse 0.3900  mae 0.3000" in line
    assert "auc" not in line


def test_durations_round_into_the_next_unit():
    spans = [0.0123, 0.9999, 59.99, 307, 3599.9, 7500, 273_600]
    assert list(map(duration, spans)) == ["12ms", "1.0s", "1m 00s", "5m 07s", "1h 00m", "2h 05m", "3d 4h"]


@pytest.mark.parametrize("where", ["output", "remote"])
def test_a_restart_appends_to_the_log(where, request):
    output = request.getfixturevalue(where)
    for text in ("first run", "second run"):
        start_logging(configure(output.url), "server-0", console=False)
        log.info(text)
        flush_logs()
    assert messages(output) == ["first run", "second run"]


def test_a_process_with_nothing_to_say_still_has_a_log_that_names_it(output):
    start_logging(configure(output.url), "worker-1", console=False)
    assert f"worker-1 started as pid {os.getpid()} on " in output.read("logs/worker-1.log").decode()


@pytest.mark.parametrize("console", [True, False])
def test_only_a_console_process_prints(console, output, capsys):
    start_logging(configure(output.url), "server-0", console=console)
    log.warning("look")
    printed = capsys.readouterr()
    assert (printed.out, printed.err.endswith("  warning: look\n")) == ("", console)
    assert messages(output) == ["warning: look"]


def test_what_a_stores_client_logs_goes_to_the_file_alone(output, capsys):
    start_logging(configure(output.url), "server-0", console=True)
    logging.getLogger("asyncio").error("Task exception was never retrieved")
    assert (messages(output), capsys.readouterr().err) == (["error: Task exception was never retrieved"], "")


def test_a_closed_console_ends_nothing(output, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with monkeypatch.context() as patch, io.TextIOWrapper(io.FileIO(writer, "w")) as pipe:
        patch.setattr("sys.stderr", pipe)
        start_logging(configure(output.url), "server-0", console=True)
        log.info("nobody reads this")
        flush_logs()
    assert messages(output) == ["nobody reads this"]


def test_control_characters_are_spelled_out(output):
    start_logging(configure(output.url), "server-0", console=False)
    log.info("file %s", "a\x1b[2J\udcff%s.csv")
    assert messages(output) == [r"file a\x1b[2J\udcff%s.csv"]


def test_json_logs_carry_the_summary(output, capsys):
    config = configure(output.url, monitor={"log_format": "json"})
    start_logging(config, "server-0", console=True)
    monitor = Monitor(config, output, "job")
    monitor.finished_pass(summary(hour(0)))
    monitor.event("hold", "two\nlines", hour(0))
    monitor.close("finished")
    text = output.read("logs/server-0.log").decode()
    _, first, second = map(json.loads, text.splitlines())
    assert (first["event"], first["auc"], first["process"]) == ("pass", 0.7431, "server-0")
    assert list(second) == ["time", "level", "process", "message", "event"]
    assert (second["level"], second["message"]) == ("warning", "20240101/1: hold: two\nlines")
    assert capsys.readouterr().err.splitlines() == text.splitlines()[1:]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_secret_reaches_a_log_or_the_state(log_format, output, capsys):
    config = configure(
        output.url,
        storage_options={"secret": 'hunter"2', "client_kwargs": {"endpoint_url": "http://127.0.0.1:1"}},
        data={"path": "ftp://ann:swordfish@127.0.0.1/%Y%m%d/%H", "storage_options": {"token": "sesame"}},
        monitor={"log_format": log_format},
    )
    leak = 'hunter"2 sesame swordfish s3://a:letmein@b/c?signature=opensesame at http://127.0.0.1:1'
    start_logging(config, "server-0", console=True)
    monitor = Monitor(config, output, "job")
    monitor.waiting(leak, 0)
    monitor.event("warning", leak)
    monitor.finished_pass(summary(hour(0), missing=[leak]))
    log.error("failed", exc_info=ValueError(leak))
    monitor.close("failed", leak)
    files = [output.read(f"logs/{name}").decode() for name in ("server-0.log", "state.json")]
    for text in (*files, capsys.readouterr().err):
        assert "*** *** *** s3://b/c at http://127.0.0.1:1" in text
        assert not any(word in text for word in ("hunter", "sesame", "swordfish", "letmein"))


def test_a_local_log_rotates_and_drops_the_oldest(output):
    handler = LocalLog(Path(output.path("logs/a.log")), max_bytes=20, kept=2)
    say(handler, *(f"line {number}" for number in range(9)))
    handler.close()
    assert {name: output.read(f"logs/{name}") for name in output.list("logs")} == {
        "a.log": b"line 8\n",
        "a.log.1": b"line 6\nline 7\n",
        "a.log.2": b"line 4\nline 5\n",
    }


def test_a_remote_log_rotates_and_drops_the_oldest(remote):
    handler = RemoteLog(remote, "a", max_bytes=20, kept=2)
    for number in range(9):
        say(handler, f"line {number}")
        handler.flush()
    contents = [remote.read(f"logs/{name}") for name in remote.list("logs")]
    assert contents == [b"line 8\n", b"line 4\nline 5\n", b"line 6\nline 7\n"]


def test_a_remote_log_uploads_by_itself(remote):
    say(RemoteLog(remote, "a", delay=0.01), "soon")
    wait_until(lambda: remote.exists("logs/a.log"))
    assert remote.read("logs/a.log") == b"soon\n"


def test_in_an_old_job_routine_lines_wait_for_their_upload_but_a_warning_does_not(remote):
    handler = RemoteLog(remote, "a", delay=0.01)
    handler._pace._began -= 3600
    say(handler, "routine")
    assert handler._timer.interval == 30
    say(handler, "warning", level=logging.WARNING)
    wait_until(lambda: remote.exists("logs/a.log"), seconds=20)
    assert remote.read("logs/a.log") == b"routine\nwarning\n"


def test_a_remote_log_outlasts_an_outage(remote, monkeypatch, capsys):
    def refuse(*_, **__):
        raise Failure("the store is away")

    handler = RemoteLog(remote, "a")
    with monkeypatch.context() as outage:
        outage.setattr(remote, "write", refuse)
        for text in ("one", "two"):
            say(handler, text)
            handler.flush()
    handler.flush()
    assert capsys.readouterr().err.count("the store is away") == 1
    assert remote.read("logs/a.log") == b"one\ntwo\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_told_once_and_ends_nothing(output, capsys):
    Path(output.path("logs")).mkdir(parents=True)
    Path(output.path("logs/server-0.log")).symlink_to("/dev/full")
    start_logging(configure(output.url), "server-0", console=True)
    for number in range(3):
        log.info("pass %d", number)
    flush_logs()
    printed = capsys.readouterr().err
    assert printed.count("No space left") == 1
    assert "pass 2" in printed
    assert "Traceback" not in printed
