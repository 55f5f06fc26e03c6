"""What becomes of each message of a topic, and of wrong commands."""

import json
import logging
import os
import time

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ps_trainer.cli.app import app
from ps_trainer.data.starter.text import starter_config
from ps_trainer.errors import OutageError, UserError
from tests.broker import Topic
from tests.jobs.harness import draw
from tests.kafka.reading import DAY, HOUR, following, ids, lines, marked, numbered, partition
from tests.servers import free_ports
from tests.waiting import wait_until

SECRET = "hunter2-Zq81xv"


def test_messages_land_by_their_timestamps_and_a_later_run_adds_only_the_new_ones(topic, out):
    topic.send(numbered(4), DAY + HOUR)
    topic.send(numbered(4, 6), DAY + 3 * HOUR + 59)
    assert "Wrote 6 rows and marked 4 partitions" in partition(topic.url, out)
    assert ids(out, "*/01/*.jsonl") == [0, 1, 2, 3] and ids(out, "*/03/*.jsonl") == [4, 5]
    assert "Wrote 0 rows and marked 0" in partition(topic.url, out)
    topic.send(numbered(6, 7), DAY + HOUR)
    topic.send(numbered(7, 8), DAY + 5 * HOUR)
    assert "Late rows among them: 1." in partition(topic.url, out)
    assert ids(out) == [*range(8)] and len([*out.glob("*/01/*.jsonl")]) == 2
    assert marked(out) == [f"20240101/{hour:02}" for hour in range(6)]


def test_while_it_catches_up_no_marker_comes_before_a_partitions_rows(topic, out, monkeypatch):
    monkeypatch.setattr("ps_trainer.kafka.topic._BATCH_MESSAGES", 150)
    for hour in range(10):
        topic.send(numbered(330 * hour, 330 * hour + 300), DAY + hour * HOUR, partition=0)
        topic.send(numbered(330 * hour + 300, 330 * hour + 330), DAY + hour * HOUR, partition=1)
    assert "Late" not in partition(topic.url, out)
    assert ids(out) == [*range(3300)] and len(marked(out)) == 10
    first_marker, last_file = out / "20240101/00/_SUCCESS", max(out.glob("20240101/09/*.jsonl"))
    assert first_marker.stat().st_mtime < last_file.stat().st_mtime


def test_a_later_run_keeps_the_options_and_init_reads_the_folder(topic, out):
    rows = [{"id": at, "click": at % 2, "item": f"i{at % 3}", "at": "2024-01-01T00:40Z"} for at in range(30)]
    topic.send(rows[:20])
    partition(topic.url, out, "--time-column", "at", "--minutes", "30", "--timezone", "Europe/Berlin")
    topic.send(rows[20:])
    partition(topic.url, out)
    assert ids(out, "20240101/0130/*.jsonl") == [*range(30)]
    assert all(text in starter_config(str(out), None) for text in ("Europe/Berlin", "minutes: 30", "%H%M"))
    with pytest.raises(UserError, match="was cut with --minutes 30 --timezone Europe/Berlin"):
        partition(topic.url, out, "--minutes", "60")


def test_objects_keep_their_text_and_all_else_is_set_aside(topic, out, caplog):
    kept = {
        b'{"at": 1704067200, "id": 18446744073709551615, "big": 123456789012345678901234567890}': None,
        '{"at": "2024-01-01 00:05", "name": "Zoë\u2028", "price": 1.50, "more": {"a": [1]}}'.encode(): None,
        b'{"at": 1704067200000, "price": NaN}': None,
        b'{\r\n "at": 1704067200.5,\n "text": "a\\nb"\n}\n': b'{   "at": 1704067200.5,  "text": "a\\nb" }',
        b'\xef\xbb\xbf{"at": 1704067201}': b'{"at": 1704067201}',
        b'\0\0\0\0\x07{"at": 1704067202}': b'{"at": 1704067202}',
    }
    rejected = {
        b"[1, 2]": "not a JSON object",
        b"7": "not a JSON object",
        b'{"at": 1704067200': "not a JSON object",
        b'{"at": 1704067200}\n{"at": 1704067200}': "not a JSON object",
        b'{"at": 1704067200, "name": "\xff"}': "not a JSON object",
        b"[" * 100_000: "not a JSON object",
        b'{"id": 1}': 'no value of "at"',
        b'{"at": [1704067200]}': "see --time-format",
        b'{"at": "\\ud800"}': "see --time-format",
        b'{"at": "01/02/2024"}': "see --time-format",
        b'{"at": 0}': "see --time-format",
        b'{"at": "9999-12-31"}': "more than a day ahead",
        b'{"at": "2001-01-01"}': "more than a year before",
    }
    topic.send([*kept, None, b"", *rejected], partition=0)
    printed = partition(topic.url, out, "--time-column", "at")
    assert f"Left out 2 tombstones and {len(rejected)} rejected messages" in printed
    assert lines(out) == [written or sent for sent, written in kept.items()] and marked(out) == [
        "20240101/00"
    ]
    aside = {
        each["message"].encode(errors="surrogateescape"): each["reason"]
        for each in map(json.loads, lines(out, "_rejected/*/*"))
    }
    assert aside.keys() == rejected.keys() and all(rejected[each] in aside[each] for each in aside)
    assert "offset 8 of Kafka partition 0: it is not a JSON object" in caplog.text


def test_a_wrong_time_column_commits_nothing(topic, out):
    topic.send(numbered(3, at=DAY))
    with pytest.raises(UserError, match=r'none of 3 messages is .* no value of "time"'):
        partition(topic.url, out, "--time-column", "time")
    partition(topic.url, out, "--time-column", "at")
    assert ids(out) == [0, 1, 2]


def test_quiet_minutes_get_markers_and_the_running_minute_gets_none(topic, out, monkeypatch):
    monkeypatch.setattr("ps_trainer.store.backends.disk._sync", lambda _: None)  # up to 1,440 markers
    now = time.time()
    topic.send(numbered(1), now - 300)
    topic.send(numbered(1, 2), now + 600)
    with following(topic.url, out, minutes=1) as run:
        minutes = [time.strftime("%Y%m%d/%H%M", time.gmtime(now - 60 * back)) for back in range(5, 1, -1)]
        wait_until(lambda: run.done() or set(minutes) <= set(marked(out)))
    run.result()
    assert marked(out)[0].endswith("/0000") and marked(out)[-1] < time.strftime("%Y%m%d/%H%M", time.gmtime())
    assert ids(out) == [0, 1]


def test_latest_starts_a_new_folder_at_the_end_and_skips_nothing_afterwards(topic, out):
    topic.send(numbered(3), DAY)
    partition(topic.url, out, "--option", "auto.offset.reset=latest")
    topic.send(numbered(3, 6), DAY)
    partition(topic.url, out, "--option", "auto.offset.reset=latest")
    assert ids(out) == [3, 4, 5]


def test_a_job_trains_each_message_once_though_some_are_late_or_lack_fields(topic, site):
    def send(index, rows, name):
        columns = draw(site._rng, rows, 1000 * len(site.files))
        site.files[site.partition(index) / name] = columns
        messages = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        topic.send(
            [{key: each[key] for key in each if each[key] != ""} for each in messages], DAY + index * 6 * HOUR
        )

    for index in 0, 1, 3:
        send(index, 50, "on time")
    partition(topic.url, site.folder / "data", "--minutes", "360")
    site.train()
    send(1, 7, "late")
    send(7, 50, "on time")
    partition(topic.url, site.folder / "data")
    [late] = site.partition(1).glob("*2.jsonl")
    os.utime(late, (1, 1))  # a fresh file is watched for some seconds
    site.settings["passes.days"] = "20240101+2"
    assert f"{late.name} landed after pass 20240101/2" in site.train()
    assert site.passes("rows") == [50, 50, 0, 50, 7, 0, 0, 50]
    site.assert_each_row_trained_once()


def test_join_matches_two_topics_by_ids_that_a_float_could_not_tell_apart(topic, broker, tmp_path):
    clicks, requests = Topic(broker, f"{topic.name}-clicks"), [2**64 - 1, 2**64 - 2, 2**64 - 3]
    topic.send([{"time": DAY, "request": requests[0], "price": 2.5}])
    topic.send([{"time": DAY + 1, "request": requests[1]}, {"time": DAY + HOUR, "request": requests[2]}])
    clicks.send([{"time": DAY + 9, "request": requests[1]}, {"time": DAY + HOUR, "request": requests[2]}])
    for name, each in {"shown": topic, "clicks": clicks}.items():
        partition(each.url, tmp_path / name, "--time-column", "time")
    (tmp_path / "events.yaml").write_text(
        "{out: rows, days: 20240101..202401010100, impressions: {path: shown/%Y%m%d/%H},"
        " labels: [{name: click, path: clicks/%Y%m%d/%H, keys: [request], window: 1m}]}"
    )
    CliRunner().invoke(app, ["join", str(tmp_path / "events.yaml")], catch_exceptions=False)
    rows = pq.read_table(tmp_path / "rows/20240101/00").to_pylist()
    assert {int(row["request"]): row["click"] for row in rows} == {requests[0]: 0, requests[1]: 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--option", SECRET], "write KEY=VALUE"),
        (["--option", f"security.protocol={SECRET}"], 'Invalid value "\\*\\*\\*"'),
        (["--option", f"sasl.pasword={SECRET}"], "No such configuration property"),
        (["--option", f"oauth_cb={SECRET}"], "--option: "),
        (["--option", "sasl.password=${NO_SUCH_VARIABLE}"], "NO_SUCH_VARIABLE is not set"),
        (["--option", "isolation.level=read_uncommitted"], "is always read_committed"),
        (["--option", "sasl.password=", SECRET], "name one topic"),
        (["--option", "debug=security"], "could show credentials"),
        (["--time-format", "%Y"], "needs --time-column"),
    ],
)
def test_wrong_options_are_refused_without_quoting_a_value(topic, out, arguments, message):
    with pytest.raises(UserError, match=message) as refusal:
        partition(topic.url, out, *arguments)
    assert SECRET not in str(refusal.value)


def test_a_wrong_topic_or_folder_is_refused(topic, broker, out):
    with pytest.raises(UserError, match="A login goes into --option") as refusal:
        partition(topic.url.replace("//", f"//me:{SECRET}@"), out)
    assert SECRET not in str(refusal.value)
    with pytest.raises(UserError, match="there is no such topic"):
        partition(f"{topic.url}-misspelt", out)
    topic.send(numbered(1), DAY)
    partition(topic.url, out)
    with pytest.raises(UserError, match="give each topic its own folder"):
        partition(f"kafka://{broker.address}/other", out)
    (out / "_kafka/00000001.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        partition(topic.url, out)
    (out / "_kafka/00000001.json").unlink()
    with pytest.raises(UserError, match="holds partitions, but no offsets"):
        partition(topic.url, out)


def test_credentials_reach_no_log_error_or_file(topic, out, monkeypatch, caplog, capfd):
    monkeypatch.setattr("ps_trainer.kafka.topic.FIRST_ANSWER_SECONDS", 0)
    monkeypatch.setenv("KAFKA_PASSWORD", SECRET)
    caplog.set_level(logging.INFO, "ps_trainer")
    # The client's own log would show its `client.id`.
    options = ["sasl.password=${KAFKA_PASSWORD}", f"sasl.username={SECRET}", f"client.id={SECRET}"]
    options = [word for option in options for word in ("--option", option)]
    topic.send(numbered(1), DAY)
    printed = partition(topic.url, out, *options)
    monkeypatch.setattr("ps_trainer.kafka.topic.REQUEST_SECONDS", 0.5)
    with pytest.raises(OutageError, match=r"does not answer: .*Connection refused") as outage:
        login = ["--option", "security.protocol=sasl_plaintext", "--option", "sasl.mechanism=PLAIN"]
        partition(f"kafka://127.0.0.1:{free_ports(1)[0]}/{topic.name}", out, *options, *login)
    stored = [file.read_text() for file in out.rglob("*") if file.is_file()]
    assert SECRET not in "".join([printed, str(outage.value), caplog.text, *capfd.readouterr(), *stored])
