"""The summaries of passes, through restarts and rewinds."""

from itertools import count

import pytest

from ps_trainer.errors import UserError
from ps_trainer.store.history import History
from ps_trainer.store.output import Output
from tests.store.commits import hour


def summary(number, rows=1):
    return {"start": hour(number).start, "rows": rows, "auc": None}


def write(output, *summaries):
    history = History(output)
    for one in summaries:
        history.append(one)
    history.sync()
    return history


def test_each_pass_is_read_once_in_order_and_a_later_entry_wins(either):
    write(either, *map(summary, range(22, 28)))
    write(either, summary(24, rows=2), summary(25, rows=2))
    expected = [summary(n, rows=2 if n in (24, 25) else 1) for n in range(22, 28)]
    assert History(either).read(None) == expected
    assert History(either).read(4) == expected[-4:]
    assert History(either).read(0) == []


@pytest.mark.parametrize("number", [22, 24, 25, 26, 60])
def test_a_rewind_forgets_from_that_minute_on(either, number):
    history = write(either, *map(summary, (22, 23, 24, 25, 26, 49)))
    history.rewind(hour(number).start)
    history.append(summary(number, rows=2))
    history.sync()
    earlier = [summary(n) for n in (22, 23, 24, 25, 26, 49) if n < number]
    assert History(either).read(None) == [*earlier, summary(number, rows=2)]


def test_a_torn_line_spoils_no_other(either):
    write(either, summary(1), summary(2) | {"day_metrics": {"rows": 2}})
    either.write("metrics/20240101.jsonl", either.read("metrics/20240101.jsonl")[:-9])
    assert write(either, summary(3)).read(None) == [summary(1), summary(3)]


def test_a_newer_format_is_refused(local):
    local.write("metrics/20240101.jsonl", b'{"version": 99}\n')
    with pytest.raises(UserError, match="format version 99"):
        History(local).read(None)


def minute(number):
    return {"start": hour(1).start + number, "rows": 1}


def commit(history, *numbers):
    for number in numbers:
        history.append(minute(number))
        history.sync()


def test_a_store_gets_each_line_at_most_three_times_and_ends_with_one_file_a_day(remote, monkeypatch):
    uploads, upload = [], remote.write
    monkeypatch.setattr(remote, "write", lambda name, data: (uploads.append(data), upload(name, data)))
    history = History(remote)
    commit(history, *range(1439))
    assert len(remote.list("metrics/parts")) == 23 + 59
    assert max(data.count(b"\n") for data in uploads) == 60
    assert History(remote).read() == list(map(minute, range(1439)))
    history.append(minute(1439) | {"day_metrics": {"rows": 1440}})
    assert not remote.list("metrics/parts")
    assert remote.read("metrics/20240101.jsonl").count(b"\n") == 1440
    assert sum(data.count(b"\n") for data in uploads) <= 3 * 1440


@pytest.mark.parametrize("next_minute", [59, 1440])
@pytest.mark.parametrize("reads_before", [0, 1, 30])
def test_a_merge_under_a_reader_loses_it_nothing(remote, monkeypatch, next_minute, reads_before):
    history, reader = History(remote), Output(remote.url)
    commit(history, *range(59))
    reads, read = count(), reader.read

    def read_during_a_merge(*arguments):
        if next(reads) == reads_before:
            commit(history, next_minute)
        return read(*arguments)

    monkeypatch.setattr(reader, "read", read_during_a_merge)
    assert History(reader).read()[:59] == list(map(minute, range(59)))
    assert len(remote.list("metrics/parts")) == 1


@pytest.mark.parametrize("removed", [0, 1, 2])
def test_a_crash_within_a_merge_brings_back_no_replaced_summary(remote, monkeypatch, removed):
    history, again = History(remote), minute(0) | {"rows": 2}
    commit(history, 0, 1)
    history.append(again)
    removals, remove = count(), remote.remove
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(remote, "remove", lambda name: 1 / (removed - next(removals)) and remove(name))
        commit(history, 1440)
    assert History(remote).read() == [again, minute(1)]
    commit(History(remote), 1440)
    assert History(remote).read() == [again, minute(1), minute(1440)]
    assert len(remote.list("metrics/parts")) == 1
