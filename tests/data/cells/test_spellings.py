"""With a `type`, all spellings of a value are one id. An older model warns of a feature without one."""

import random
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ps_trainer.errors import UserError
from tests.data.reading import ids_of, plain_id


def test_a_boolean_is_one_or_zero_however_it_is_spelt():
    truths = [True, np.True_, "True", "TRUE", "true", " t", "Y", "yes", 1, "1", 1.0, "1.0", "1.000e+00"]
    untruths = [False, np.False_, "False", "FALSE", "false", "F", "n", "No", 0, "0", 0.0, "0.0", "0e0"]
    assert [ids_of([value], type="boolean") for value in truths + untruths] == [[[1]]] * 13 + [[[0]]] * 13
    assert ids_of(truths + untruths, type="boolean") == [[1]] * 13 + [[0]] * 13
    assert ids_of([None, "", "NaN", "unknown"], type="boolean") == [[], [], [], [plain_id("unknown")]]
    assert ids_of(pd.array([True, None], "boolean"), type="boolean") == [[1], []]
    assert ids_of(pd.Series([True, np.nan, False]), type="boolean") == [[1], [], [0]]


def test_a_number_is_one_id_however_it_is_spelt():
    texts = ["12345678", "12345678.0", "1.2345678E7", "1.234567800000000000e+07", "+12345678", "12345678."]
    assert ids_of(texts, type="number") == [[12345678]] * 6
    assert ids_of(["-1e3", "0e0", "-0.0", str(2**64 - 1)], type="number") == [
        [2**64 - 1000],
        [0],
        [0],
        [2**64 - 1],
    ]
    halves = ids_of(["2.5", "2.50", "2.5e0"], type="number") + ids_of([2.5, 3.5], type="number")
    assert halves[:4] == [halves[0]] * 4 and halves[4] != halves[0]


@pytest.mark.parametrize("scale", [0, 2, 9, 18])
def test_a_decimal_column_holds_exact_ids(scale):
    decimals = pa.array(map(Decimal, [0, 7, 10, 2**60]), pa.decimal128(38, scale))
    assert ids_of(decimals, type="number") == [[0], [7], [10], [2**60]]


@pytest.mark.parametrize("values", [["1.152921504606847e+18"], ["1E17"], np.array([2**24 + 1], np.float32)])
def test_a_number_that_has_lost_digits_is_refused(values):
    with pytest.raises(UserError, match="a float that has lost digits"):
        ids_of(values, type="number")


def test_an_instant_is_its_microseconds_in_any_zone_and_spelling():
    draws, epoch = random.Random(3), datetime(1970, 1, 1, tzinfo=UTC)
    micros = [draws.randrange(4 * 10**9) * 10**6 + draws.choice([0, 250_000, 7]) for _ in range(300)]
    instants = [epoch + timedelta(microseconds=count) for count in micros]
    zoned = [each.astimezone(timezone(timedelta(minutes=draws.randrange(-48, 48) * 15))) for each in instants]
    for values in (
        [each.isoformat() for each in zoned],
        [f"{each:%Y-%m-%d %H:%M:%S.%f%z}" for each in zoned],
        [f"{each:%Y-%m-%dT%H:%M:%S.%f}000Z" for each in instants],
        [f"{each:%Y-%m-%d %H:%M:%S.%f} UTC" for each in instants],
        [each.replace(tzinfo=None) for each in instants],
        pa.array(instants, pa.timestamp("ns", "+05:30")),
    ):
        assert ids_of(values, type="time") == [[count] for count in micros]
    midnights = ["2024-02-29", "2024-02-29 00:00", "2024-02-29 01:00:00+01"]
    assert ids_of(midnights, type="time") == [[1709164800 * 10**6]] * 3


@pytest.mark.parametrize("text", ["01/02/2024", "2024-13-01", "2024-01-01 noon", "1704067200"])
def test_what_is_no_iso_time_is_refused(text):
    with pytest.raises(UserError, match="which is not a time such as"):
        ids_of([text], type="time")


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("True", "type: boolean"),
        ("false", "type: boolean"),
        ("1.2345678E7", "type: number"),
        ("1e+05", "type: number"),
        ("0E-9", "type: number"),
        ("NaN", "type: number"),
        ("2024-01-01T10:00:00Z", "type: time"),
        ("[3, 7]", "brackets: true"),
    ],
)
def test_in_an_older_model_a_doubtful_spelling_keeps_its_id_and_is_warned_of(caplog, text, fix):
    assert ids_of([text], by_value=False, type="text") == [[plain_id(text)]] and not caplog.messages
    assert ids_of([text] * 5000, by_value=False) == [[plain_id(text)]] * 5000
    (warning,) = caplog.messages
    assert 'column "x"' in warning and fix in warning


def test_in_an_older_model_a_float32_past_its_exact_range_is_warned_of(caplog):
    assert ids_of(np.array([2**24 - 1], np.float32), False) == [[2**24 - 1]] and not caplog.messages
    assert ids_of(np.array([2**24 + 1], np.float32), False) == [[2**24]] and "as float32" in caplog.text


def test_ordinary_ids_are_not_warned_of(caplog):
    ids_of(
        ["u7", "12e45678", "3.9", "1.5e", "a9f3e1c2", "2024-01-01", "blue", "Anne", "[x", "10.0.0.1"], False
    )
    assert not caplog.messages
