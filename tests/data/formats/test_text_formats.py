"""What is particular to JSON Lines and to the formats of tokens."""

import json
import logging
import random

import pytest

from ps_trainer.data.cells.block import MAX_LINE_BYTES, MAX_ROW_IDS
from ps_trainer.errors import UserError
from tests.data.reading import NO_LABEL, Row, plain_id, read_text


def test_json_strings_are_read_as_json_reads_them(tmp_path):
    draws = random.Random(1)
    texts = [
        "x" + "".join(draws.choices('a"\\/\b\f\n\r\t\x01é€😀{}[],:', k=size)) + "x" for size in range(80)
    ]
    lines = [
        json.dumps({"skip": {text: [text, {"a": 1}]}, "é": [text, None], "y": True}, ensure_ascii=escape)
        for text in texts
        for escape in (True, False)
    ]
    result = read_text(tmp_path, "\n".join(lines), sparse="é")
    assert result.rows == [Row(1, [], [[plain_id(text)]]) for text in texts for _ in range(2)]


@pytest.mark.parametrize(
    "line",
    [
        '{"y": 1, "a": 5',
        '{"y": 1, "a": "5}',
        '{"y": 1, "a": 12x}',
        '{"y": 1, "a": Infinity}',
        '{"y": 1, "a": [5}',
        '{"y": 1, "a": "\\q"}',
        '{"y": 1, "a": "\\ud800\\u0041"}',
        '{"y": 1, "a": {"b": 5}}',
        '{"y": 1 "a": 5}',
        '{"y": 1, "a": 5}{"y": 1, "a": 5}',
        '{"y": [1, 0], "a": 5}',
        "{}",
        "[1, 5]",
    ],
)
def test_a_line_that_is_not_one_flat_object_is_bad(tmp_path, line):
    result = read_text(tmp_path, f'{{"y":0,"a":[]}}\n{line}\n{{ "a" : 6 , "y" : 1 }}\n', sparse="a")
    assert result.rows == [Row(0, [], [[]]), Row(1, [], [[6]])]
    assert [bad.line for bad in result.bad] == [2]


def test_names_may_be_spelt_otherwise_throughout_a_file(tmp_path):
    for content in '{"Y": 1, "User ID": 5}', "Y:1 userId:5":
        assert read_text(tmp_path, content, sparse="user_id").rows == [Row(1, [], [[5]])]


def test_a_slot_may_repeat_to_fill_a_dense_feature(tmp_path):
    content = "y:1 d:1 a:u:7 d:2 other:x\ny:0 a:\ny:0 d:1\ny:0 d:1 d:2 d:3\ny:0 loose\n"
    result = read_text(tmp_path, content, dense={"name": "d", "size": 2, "missing": -1}, sparse="a")
    assert result.rows == [Row(1, [1, 2], [[plain_id("u:7")]]), Row(0, [-1, -1], [[]])]
    assert [bad.reason[:38] for bad in result.bad] == [
        *['column "d" does not hold exactly 2 num'] * 2,
        'has "loose", which lacks a colon or wh',
    ]


def test_feasign_rows_may_start_with_an_id(tmp_path):
    content = "req:17\t1:1 5:2\n0:1\t6:2\n18\t0:1 7:2 8:2\n"
    result = read_text(tmp_path, content, label="1", sparse="2", keep="row_id")
    assert [row.ids for row in result.rows] == [[[5]], [[6]], [[7, 8]]]
    assert result.joined.keep.to_pydict() == {"row_id": ["req:17", None, "18"]}


def test_libsvm_keeps_weights_and_passes_over_queries_and_comments(tmp_path):
    content = "# made by a tool\n+1 qid:3 5:0.5 9:2 # a note\n-1\n0 5:x\n0 x5:1\n"
    result = read_text(tmp_path, content, sparse="anything")
    assert result.rows == [Row(1, [], [[5, 9]]), Row(0, [], [[]])]
    assert result.joined.id_weights.tolist() == [0.5, 2]
    assert [bad.line for bad in result.bad] == [4, 5]


def test_libffm_weights_stay_with_their_ids(tmp_path):
    result = read_text(tmp_path, "1 1:10:0.5 0:20:2 1:30:4 9:1:1\n0 0:40:1\n0 0:40\n", sparse="0..1")
    assert [row.ids for row in result.rows] == [[[20], [10, 30]], [[40], []]]
    assert result.joined.id_weights.tolist() == [2, 0.5, 4, 1] and len(result.bad) == 1


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 1 2 5", 'ends before slot "a" does'),
        ("1 1 x 5", 'has "x" where the count of slot "a" should be'),
        ("1 1 1 5 1 6", 'goes on with "1 6" after the last slot of data.columns'),
        ("1 1 1 5\0\0\0", 'goes on with "\\x00\\x00\\x00" after the last slot of data.columns'),
        ("0 1 5", NO_LABEL),
    ],
)
def test_a_multislot_line_must_fit_its_slots(tmp_path, line, reason):
    result = read_text(tmp_path, f"1 0 0\n{line}\n", columns=["y", "a"], sparse="a")
    assert [bad.reason for bad in result.bad] == [reason] and len(result.rows) == 1


def test_lines_and_ids_have_limits(tmp_path):
    longest = "y:1 a:2 pad:".ljust(MAX_LINE_BYTES - 1, "x")
    lines = [
        "y:1 a:1",
        longest,
        longest + "x",
        "y:1" + " a:3" * MAX_ROW_IDS,
        "y:1" + " a:4" * (MAX_ROW_IDS + 1),
    ]
    result = read_text(tmp_path, "\n".join([*lines, "y:2 a:5", "y:1 a:6"]), sparse="a", split_mb=100)
    assert [row.ids[0][0] for row in result.rows] == [1, 2, 3, 6]
    assert [bad.line for bad in result.bad] == [3, 5, 6]
    assert "16 MiB" in result.bad[0].reason and "100,000 ids" in result.bad[1].reason


def test_a_misspelt_name_does_not_pass_in_silence(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "ps_trainer"):
        read_text(tmp_path, "y:1 user:5\n" * 100, sparse="usr")
    assert 'no value for "usr" in 100 rows' in caplog.text
    with pytest.raises(UserError, match='no "klick" nor any feature; did you mean "click"'):
        read_text(tmp_path, "click:1 user:5\n", label="klick", sparse="usr")
