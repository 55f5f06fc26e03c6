"""Each committed message lands once, whatever happens to the command, the broker or the topic."""

import signal
from itertools import count

import pytest

from ps_trainer.data.partition.folder import Layout
from ps_trainer.errors import UserError
from ps_trainer.kafka.journal import CopyState, Journal
from ps_trainer.store.output import Output
from tests.broker import Broker, Topic
from tests.jobs.faults import Fault
from tests.jobs.harness import Run
from tests.kafka.reading import DAY, HOUR, following, ids, marked, numbered, partition
from tests.relay import Relay
from tests.waiting import wait_until

ACCEPT_LOSS = "--option", "auto.offset.reset=earliest"


def wait_for_rows(run, out, rows):
    wait_until(lambda: (run.done() and run.result()) or len(ids(out)) >= rows, f"{rows} rows have landed")


def test_a_kill_before_any_write_loses_and_repeats_nothing(topic, out, tmp_path):
    topic.send(numbered(2), DAY)
    partition(topic.url, out)
    sent, arguments = 2, ["partition", topic.url, "--out", str(out)]
    for nth in count(1):
        for hour in 0, 2 * nth:  # late rows, a quiet hour and a new one
            topic.send(numbered(sent, sent := sent + 4), DAY + hour * HOUR)
        kill = Fault(tmp_path / f"fired-{nth}", "os:replace", nth)  # each write ends with one
        run = Run(arguments, tmp_path, tmp_path / "console", [kill])
        run.process.join(100)
        run.wait(-signal.SIGKILL if kill.fired else 0)
        newest = f"20240101/{2 * nth:02}"
        assert newest not in marked(out) or len(ids(out, f"{newest}/*.jsonl")) == 4
        before = {file: file.stat().st_mtime_ns for file in out.glob("2*/*/[!.]*")}
        partition(topic.url, out)
        assert ids(out) == [*range(sent)] and len(marked(out)) == 2 * nth + 1
        assert all(file.stat().st_mtime_ns == modified for file, modified in before.items())
        assert not [*out.rglob("*.tmp")]
        if not kill.fired:
            break
    assert nth == 7  # the commit, a file, two markers, a late file, and the commit without its rows


def test_a_signal_writes_what_is_held_and_a_second_copy_is_refused(topic, out, tmp_path):
    topic.send(numbered(4), DAY)
    run = Run(["partition", topic.url, "--out", str(out), "--follow"], tmp_path, tmp_path / "console", [])
    try:
        wait_until(lambda: "ready up to 20240101/00" in run.console)
        with pytest.raises(UserError, match="another `partition` is writing"):
            partition(topic.url, out)
    finally:
        run.process.terminate()
    assert "Wrote 4 rows" in run.wait(128 + signal.SIGTERM) and ids(out) == [0, 1, 2, 3]


def test_a_file_that_the_user_has_moved_does_not_come_back(topic, out):
    topic.send(numbered(2), DAY)
    partition(topic.url, out)
    next(out.glob("2*/*/*.jsonl")).unlink()
    partition(topic.url, out)
    assert not ids(out)


def test_it_waits_out_an_outage(tmp_path, out, monkeypatch, caplog):
    monkeypatch.setattr("ps_trainer.kafka.topic.REQUEST_SECONDS", 1)
    with Broker(tmp_path) as broker:
        topic = Topic(broker, "events")
        topic.send(numbered(10), DAY)
        with following(topic.url, out) as run:
            wait_for_rows(run, out, 10)
            broker.stop()
            wait_until(lambda: run.done() or f"waiting for {topic.url} to answer again" in caplog.text)
            broker.start()
            topic.send(numbered(10, 20), DAY + HOUR)
            wait_for_rows(run, out, 20)
        run.result()
    assert ids(out) == [*range(20)]


def test_only_committed_messages_land_and_an_open_transaction_holds_the_markers(topic, out):
    topic.send(numbered(2), DAY)
    aborted, unfinished = topic.begin_transaction(), topic.begin_transaction()
    topic.send(numbered(100, 104), DAY, producer=aborted)
    aborted.abort_transaction()
    topic.send(numbered(2, 4), DAY, producer=unfinished)
    topic.send(numbered(4, 6), DAY)
    partition(topic.url, out)
    assert ids(out) == [0, 1] and not marked(out)
    unfinished.commit_transaction()
    assert "Late" not in partition(topic.url, out)
    assert ids(out) == [*range(6)] and marked(out) == ["20240101/00"]


def test_messages_that_were_deleted_unread_stop_it_until_the_loss_is_accepted(topic, out, caplog):
    topic.send(numbered(3), DAY, partition=1)
    partition(topic.url, out)
    topic.send(numbered(3, 6), DAY, partition=1)
    topic.delete_records(1, before=3)
    partition(topic.url, out)  # those had been read
    topic.send(numbered(6, 10), DAY, partition=1)
    topic.delete_records(1, before=8)
    with pytest.raises(
        UserError, match="offsets 6 to 7 of Kafka partition 1 were deleted before they were read"
    ):
        partition(topic.url, out)
    partition(topic.url, out, *ACCEPT_LOSS)
    assert ids(out) == [*range(6), 8, 9] and "offsets 6 to 7" in caplog.text


def test_messages_that_are_deleted_under_a_running_command_stop_it(topic, out):
    topic.send(numbered(2), DAY, partition=0)
    with following(topic.url, out) as run:
        wait_for_rows(run, out, 2)
        topic.send(numbered(2, 6), DAY, partition=0, producer=(unfinished := topic.begin_transaction()))
        topic.delete_records(0, before=4)
        unfinished.commit_transaction()
        with pytest.raises(UserError, match="offsets 2 to 3 of Kafka partition 0 were deleted"):
            run.result(100)
    assert ids(out) == [0, 1]


def test_a_new_kafka_partition_is_read_from_its_start(topic, out):
    topic.send(numbered(2), DAY)
    with following(topic.url, out) as run:
        wait_for_rows(run, out, 2)
        topic.add_partition()
        topic.send(numbered(2, 8), DAY)
        wait_for_rows(run, out, 8)
    topic.add_partition()
    topic.send(numbered(8, 16), DAY)
    partition(topic.url, out)
    assert ids(out) == [*range(16)]


@pytest.mark.parametrize(("partitions", "messages"), [(2, 2), (2, 20), (1, 20)])
def test_a_topic_that_was_made_again_is_noticed_however_much_it_holds(topic, out, partitions, messages):
    topic.send(numbered(6), DAY)
    partition(topic.url, out)
    topic.delete()
    topic.create(partitions)
    topic.send(numbered(6, 6 + messages), DAY)
    with pytest.raises(UserError, match="is not the topic that was read before"):
        partition(topic.url, out)
    partition(topic.url, out, *ACCEPT_LOSS)
    assert ids(out) == [*range(6 + messages)]


def test_a_topic_that_is_made_again_under_a_running_command_stops_it(topic, out, monkeypatch, caplog):
    monkeypatch.setattr("ps_trainer.kafka.topic.REQUEST_SECONDS", 1)
    topic.send(numbered(6), DAY)
    with following(topic.url, out) as run:
        wait_for_rows(run, out, 6)
        topic.delete()
        wait_until(lambda: "Unknown topic" in caplog.text)
        topic.create(2)
        topic.send(numbered(6, 30), DAY)
        with pytest.raises(UserError, match="is not the topic that was read before"):
            run.result(100)
    assert ids(out) == [*range(6)]


def test_the_folder_may_be_on_s3(topic, s3):
    output = Output(f"{s3.url}/events", s3.options)
    for hour in 1, 2:
        topic.send(numbered(4 * hour, 4 * hour + 4), DAY + hour * HOUR)
        with following(topic.url, output) as run:
            wait_until(lambda: run.done() or output.exists(f"20240101/{hour:02}/_SUCCESS"))  # noqa: B023
        assert run.result()[1].rows == 4
    assert output.list("20240101/00") == ["_SUCCESS"] and len(output.list("_kafka")) == 1
    names = [f"20240101/02/{name}" for name in output.list("20240101/02")]
    assert b"".join(map(output.read, names)).count(b"\n") == 4


def test_it_waits_out_an_outage_of_the_store(topic, s3, caplog):
    direct = Output(s3.url, s3.options)
    topic.send(numbered(4), DAY)
    with Relay(int(s3.options["endpoint_url"].rpartition(":")[2])) as relay:
        options = s3.options | {"endpoint_url": f"http://127.0.0.1:{relay.port}"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        with following(topic.url, Output(s3.url, options)) as run:
            wait_until(lambda: run.done() or direct.exists("20240101/00/_SUCCESS"))
            relay.cut()
            topic.send(numbered(4, 8), DAY + HOUR)
            wait_until(lambda: run.done() or f"waiting for {s3.url} to answer again" in caplog.text)
            relay.mend()
            wait_until(lambda: run.done() or direct.exists("20240101/01/_SUCCESS"))
    assert relay.turned_away and run.result()[1].rows == 8


@pytest.mark.parametrize("commits", [1, 3])
def test_on_s3_the_copy_that_has_fallen_behind_writes_no_row(s3, commits):
    output, state = Output(s3.url, s3.options), CopyState("events", Layout(), None, None)
    with Journal(output) as first, Journal(output) as second:
        for _ in range(commits):
            first.commit(state, {f"20240101/00/{first.file_name}": "{}\n"}, {}, [])
        with pytest.raises(UserError, match="another `partition` is writing"):
            second.commit(state, {f"20240101/01/{second.file_name}": "{}\n"}, {}, [])
    assert output.list("20240101") == ["00"]
