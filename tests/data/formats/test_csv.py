"""Delimited text, as programs and people write it."""

import csv
import io
import random

import pytest

from ps_trainer.data import formats
from ps_trainer.data.cells.block import MAX_QUOTED_BYTES
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import Reader
from ps_trainer.errors import UserError
from tests.data.reading import Row, cut_at, plain_id, read, read_splits, read_text, settings

KEYS = {"label": "click", "dense": "price", "sparse": "user_id"}
ROWS = [Row(1, [1.5], [[7]]), Row(0, [-20.25], [[plain_id("é x")]])]


@pytest.mark.parametrize(
    "content",
    [
        "click,price,user_id\n1,1.5,7\n0,-20.25,é x\n",
        "click\tprice\tuser_id\n1\t1.5\t7\n0\t-20.25\té x\n",
        "click|price|user_id\n1|1.5|7\n0|-20.25|é x\n",
        "click\x01price\x01user_id\n1\x011.5\x017\n0\x01-20.25\x01é x\n",
        "click;price;user_id\n1,0;1,5;7,0\n0;-20,25;é x\n",
        "click\tprice\tuser_id\n1\t1,5\t7\n0\t-20,25\té x\n",
        'click,price,user_id\n1,"1,5",7\n0,"-20,25",é x\n',
        'sep=;\nclick;price;user_id\n1;"1,5";7\n0;-20.25;é x\n',
        '"click","price","user_id"\r\n"1","1.5","7"\r\n"0","-20.25","é x"\r\n',
        ' Click , PRICE, "User ID"\n1 , 1.5, 7\n0, -20.25 , "é x" \n',
        'user_id,note,price,,click\n7,"a, ""b""\n1,2,3,4,5",1.5,,true\né x,5" disk,-20.25,,-1\n',
        "Clicks, by user and price,\n,,\nclick,price,user_id\n1,1.5,7\n,,\n0,-20.25,é x\n,,\n",
        'click,price,user_id,"a\nnote"\n1,1.5,7,\n0,-20.25,é x,\n',
        "click,price,user_id\n1,1.5,7,\n0,-20.25,é x,\n",
        "click,price,user_id,\n1,1.5,7\n0,-20.25,é x\n",
    ],
)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, content):
    result = read_text(tmp_path, content, **KEYS)
    assert (result.rows, result.bad) == (ROWS, [])


def test_a_file_without_a_header_is_named_by_the_config(tmp_path):
    content, columns = "1\t1.5\t7\n0\t-20.25\té x\n", ["click", "price", "user_id"]
    assert read_text(tmp_path, content, columns=columns, **KEYS).rows == ROWS
    assert read_text(tmp_path, "\t".join(columns) + "\n" + content, columns=columns, **KEYS).rows == ROWS
    assert len(read_text(tmp_path, "0,1\n1,0\n", columns="0..1", label="0", sparse="1").rows) == 2


def test_criteos_own_file_needs_no_names(tmp_path):
    line = "\t".join(["1", "5", *[""] * 12, *["68fd1e64"] * 25, ""])
    result = read_text(tmp_path, f"{line}\n{line}\n", label="label", dense="I1..I13", sparse="C1..C26")
    assert result.rows == [Row(1, [5] + [0] * 12, [[plain_id("68fd1e64")]] * 25 + [[]])] * 2


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("click,prize,user_id\n1,2,3\n", {}, 'part: there is no column "price"; did you mean "prize"'),
        ("click,price,user_id,price\n1,2,3,4\n", {}, '2 columns are named "price"'),
        ("1,2,3\n0,2,3\n", {}, "has no header; list the names of its 3 columns in data.columns"),
        ("1,2\n0,2\n", {"columns": ["click", "price", "user_id"]}, "have 2 fields, but data.columns names 3"),
        ("PK\x03\x04 and so on", {}, "is a zip archive or a spreadsheet"),
        ('[{"click": 1}]', {}, "is one JSON document"),
        ("1 1 1 2\n", {}, "MultiSlot text has no names"),
        (b"\xff\xfec\x00l", {}, "is not whole text in its encoding"),
        (b"PAR1\x15\x00 cut off", {}, "part: cannot be read"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, content, keys, message):
    with pytest.raises(UserError, match=message):
        read_text(tmp_path, content, **KEYS, **keys)


def test_a_file_is_examined_once_for_all_its_splits_and_again_when_rewritten(tmp_path, monkeypatch):
    calls, detect, path = [], formats.detect, tmp_path / "part"
    monkeypatch.setattr(formats, "detect", lambda *arguments: calls.append(1) or detect(*arguments))
    reader = Reader(settings(**KEYS), batch_size=8)
    for count, (header, row) in enumerate([("click;price", "1;1,5;7"), ("price,click", "1.5,1,7")], 1):
        path.write_text(f"{header}{header[5]}user_id\n" + f"{row}\n" * 30)
        assert read_splits(reader, cut_at(path, 60, 120, 180)).rows == ROWS[:1] * 30
        assert len(calls) == count


def test_a_configured_delimiter_is_the_only_one(tmp_path):
    keys = {"columns": ["y", "a"], "sparse": "a", "delimiter": "~"}
    assert read_text(tmp_path, "1~b;c\n", **keys).rows == [Row(1, [], [[plain_id("b;c")]])]
    with pytest.raises(UserError, match=r"not delimited by ';'; correct data\.delimiter"):
        read_text(tmp_path, "click,price,user_id\n1,1.5,7\n", delimiter=";", **KEYS)


def test_another_encoding_must_be_named(tmp_path):
    content = "click,price,user_id\n1,1.5,7\n0,-20.25,é x\n".encode("cp1252")
    assert "set data.encoding" in read_text(tmp_path, content, **KEYS).bad[0].reason
    assert read_text(tmp_path, content, encoding="cp1252", **KEYS).rows == ROWS


def test_a_point_among_decimal_commas_is_not_guessed_at(tmp_path):
    result = read_text(tmp_path, "click;price;user_id\n1;1,5;7\n0;1.234;7\n0;1.234,5;7\n", **KEYS)
    assert result.rows == ROWS[:1] and [bad.line for bad in result.bad] == [3, 4]
    for content in "click;price;user_id\n1;1.5;7\n0;1,234;7\n", 'click,price,user_id\n1,1.5,7\n0,"1,234",7\n':
        assert read_text(tmp_path, content, **KEYS).rows == ROWS[:1]


@pytest.mark.parametrize("content", ["", "\n\n", "\ufeff", "click,price,user_id", "click,price,user_id\n\n"])
def test_a_file_without_rows_is_empty_and_no_error(tmp_path, content):
    result = read_text(tmp_path, content, **KEYS)
    assert not result.rows and not result.left_out
    assert all(batch.dense.shape == (0, 1) and batch.offsets.tolist() == [0] for batch in result.batches)


def test_a_stray_quote_costs_only_its_own_line(tmp_path):
    result = read_text(tmp_path, 'y,a\n1,"torn\n0,2\n0,"3"\n1,"a\nb"\n1,2,3\n1,"open\n0,4\n', sparse="a")
    assert [row.ids for row in result.rows] == [[[2]], [[3]], [[plain_id("a\nb")]], [[4]]]
    assert [bad.line for bad in result.bad] == [2, 7, 8]
    assert "opens a quote" in result.bad[0].reason and "number of fields, 3" in result.bad[1].reason


@pytest.mark.parametrize("seed", range(6))
def test_quoted_line_breaks_survive_every_split_boundary(tmp_path, monkeypatch, seed):
    """The cells are made to look like rows, and like the ends of cells."""
    draws, text = random.Random(seed), io.StringIO()
    pieces = ['"', ",", "\n", "\n1,2,3\n", '","', '"\n', "x", ""]
    cells = [["".join(draws.choices(pieces, k=draws.randint(0, 4))) for _ in "ab"] for _ in range(12)]
    writer = csv.writer(text, quoting=seed % 2, lineterminator=draws.choice(["\n", "\r\n"]))
    writer.writerows([["a", "y", "b"], *([a, 1, b] for a, b in cells)])
    (path := tmp_path / "part").write_bytes(text.getvalue().encode())
    expected = [
        Row(1, [], [[plain_id(cell.strip())] if cell.strip() else [] for cell in row]) for row in cells
    ]
    monkeypatch.setattr(lines, "BLOCK_BYTES", 16 << seed)
    reader = Reader(settings(sparse=["a", "b"], format="csv"), batch_size=5)
    for position in range(1, path.stat().st_size - 1):
        result = read_splits(reader, cut_at(path, position, position + 1))
        assert (result.rows, result.bad) == (expected, []), position


def test_splits_agree_on_broken_quoting_too(tmp_path):
    draws, path = random.Random(7), tmp_path / "part"
    reader = Reader(settings(sparse="a", format="csv"), batch_size=5)
    for _ in range(12):
        path.write_text("y,a\n" + "".join(draws.choices(['"', ",", "\n", "\n1,", '\n0,"', "x"], k=20)))
        expected = read_splits(reader, cut_at(path))
        for position in range(1, path.stat().st_size):
            result = read_splits(reader, cut_at(path, position))
            assert (result.rows, result.bad) == (expected.rows, expected.bad)


@pytest.mark.parametrize("extra", [0, 1])
def test_splits_agree_on_a_row_at_the_limit(tmp_path, extra):
    inside = ("1," + "x" * 997 + "\n") * 200
    row = f'1,"{inside}'.ljust(MAX_QUOTED_BYTES - 2 + extra, "x") + '"\n'
    (path := tmp_path / "part").write_text("y,a\n" + "0,5\n" * 20 + row + "0,6\n" * 70_000)
    data = settings(sparse="a")
    expected = read(path, data)
    assert len(expected.joined) == (70_220 - 1 if extra else 70_021)
    for position in 85, 86, 100_000, 84 + len(row) - 1, 84 + len(row), 400_000:
        result = read_splits(Reader(data, batch_size=4096), cut_at(path, position))
        assert result.joined.ids.tobytes() == expected.joined.ids.tobytes() and result.bad == expected.bad


def test_among_semicolons_a_point_before_three_digits_is_not_guessed(tmp_path):
    result = read_text(tmp_path, "y;x\n1;1.500\n0;20\n", dense="x")
    assert [row.dense for row in result.rows] == [[20]] and "between thousands" in result.bad[0].reason
    result = read_text(tmp_path, "y;x\n1;1.500\n0;0.250\n", dense="x")
    assert [row.dense for row in result.rows] == [[1.5], [0.25]]


@pytest.mark.parametrize("last", ["Total,3.5\n", '"Grand Total",3.5\r\n\r\n,\r\n', "SUM,"])
def test_a_row_of_totals_is_not_scored(tmp_path, last):
    (path := tmp_path / "rows").write_text("a,x\nu1,1.5\nu2,2\n" + last)
    result = read(path, settings(sparse="a", dense="x"), labels_optional=True)
    assert len(result.joined.ids) == 2 and result.bad[0].line == 4 and "row of totals" in result.bad[0].reason


@pytest.mark.parametrize(
    "rows", [["Total,1"], ["Total,1", "Esso,2", "Total,3"], ["u,1"] * 4095 + ["Total,1", "u,2"]]
)
def test_total_may_be_an_id(tmp_path, rows):
    (path := tmp_path / "rows").write_text("\n".join(["a,x", *rows]))
    result = read(path, settings(sparse="a", dense="x"), labels_optional=True)
    assert [row.dense for row in result.rows] == [[float(row[-1])] for row in rows]


def test_a_text_file_that_is_said_to_be_parquet_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"is not Parquet, as data\.format says"):
        read_text(tmp_path, "y,x\n1,2\n", dense="x", format="parquet")
