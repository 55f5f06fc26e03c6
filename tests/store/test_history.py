"""The summaries of passes, through restarts and rewinds."""

import pytest

from ps_trainer.errors import UserError
from ps_trainer.store.history import History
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
    assert either.list("metrics") == ["20240101.jsonl", "20240102.jsonl"]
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
    write(either, summary(1), summary(2))
    either.write("metrics/20240101.jsonl", either.read("metrics/20240101.jsonl")[:-9])
    assert write(either, summary(3)).read(None) == [summary(1), summary(3)]


def test_a_newer_format_is_refused(local):
    local.write("metrics/20240101.jsonl", b'{"version": 99}\n')
    with pytest.raises(UserError, match="format version 99"):
        History(local).read(None)
