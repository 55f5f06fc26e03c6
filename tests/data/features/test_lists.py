"""Cells that hold a printed list, or ids with weights."""

import json

import numpy as np
import pytest

from ps_trainer.data.reader import Reader
from ps_trainer.errors import UserError
from tests.data.reading import ids_of, plain_id, read_text, settings


@pytest.mark.parametrize(
    "text",
    [
        "[3, 7, 9]",
        "[3,7,9]",
        "[3 7 9]",
        " [ 3  7\n 9] ",
        "[3. 7. 9.]",
        "[3.0, 7.0, nan, 9.0]",
        "[3, None, 7, NULL, 9]",
        "(3, 7, 9)",
        "{3,7,9}",
        "[[3, 7], [9]]",
        "['3', '7', '9']",
        "[np.int64(3), np.int64(7), np.int64(9)]",
    ],
)
def test_a_printed_list_has_the_ids_of_the_real_one(text):
    assert ids_of([text, "[]", "5", None], brackets=True) == [[3, 7, 9], [], [5], []]
    assert ids_of([[3, 7, 9], []], brackets=True) == [[3, 7, 9], []]


WORDS = [
    "New York",
    "a,b",
    "it's",
    'a "b"',
    "[x] y",
    "back\\slash",
    "é€😀",
    "None",
    "no\xa0break",
    "\U000e0001",
]


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda words: str(np.array(words))])
def test_quoted_items_keep_their_text(spell):
    assert ids_of([spell(WORDS)], brackets=True) == [list(map(plain_id, WORDS))]


def test_items_without_quotes_may_hold_spaces():
    york, oslo = plain_id("New York"), plain_id("Oslo")
    assert ids_of(["[New York, Oslo]", "[New York]"], brackets=True) == [[york, oslo], [york]]


@pytest.mark.parametrize(
    ("text", "reason"),
    [(str(np.arange(2000)), "shortened with ..."), ("['a, b]", "quote that does not close")],
)
def test_a_damaged_list_is_refused(text, reason):
    with pytest.raises(UserError, match=reason):
        ids_of([text], brackets=True)


def test_a_missing_number_keeps_its_place_in_a_vector(tmp_path):
    dense = [{"name": "v", "size": 3, "brackets": True, "missing": -1}]
    csv = read_text(tmp_path, 'y,v\n1,"[1.5, None, 3]"\n1,[1.5 nan 3. ]\n1,NaN\n', dense=dense)
    lines = read_text(tmp_path, '{"y":1,"v":[1.5,null,3]}\n{"y":1,"v":[1.5,NaN,3]}\n{"y":1}\n', dense=dense)
    real = Reader(settings(dense=dense), batch_size=1).from_columns(
        {"v": [[1.5, None, 3], [1.5, np.nan, 3], None]}
    )
    for rows in csv.joined, lines.joined, real:
        assert rows.dense.tolist() == [[1.5, -1, 3], [1.5, -1, 3], [-1, -1, -1]]


def test_a_dict_of_one_entry_is_one_id_with_its_weight():
    assert ids_of(["{'a': 0.5}", "{a: 2}"], brackets=True, weight_separator=":") == [[plain_id("a")]] * 2


def test_an_id_may_carry_its_weight(tmp_path):
    sparse = [{"name": "x", "separator": ";", "weight_separator": ":", "brackets": True}]
    content = "y,x\n1,a:0.5; b:c:2;7\n1,\"{'a': 0.5, 'b:c': 2, 7: 1}\"\n1,a:heavy\n1,:3\n"
    result = read_text(tmp_path, content, sparse=sparse)
    assert [row.ids for row in result.rows] == [[[plain_id("a"), plain_id("b:c"), 7]]] * 2
    assert result.joined.id_weights.tolist() == [0.5, 2, 1] * 2
    assert [bad.line for bad in result.bad] == [4, 5] and "finite weight" in result.bad[0].reason
