"""Ids and numbers, against plain Python."""

import json
import random
import struct
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from ps_trainer.data.features.transforms import id_of
from ps_trainer.data.reader import Reader
from ps_trainer.errors import UserError
from tests.data import reading
from tests.data.reading import NO_LABEL, ids_of, plain_id, read_text, settings


def test_the_id_of_a_text_never_changes():
    """Every checkpoint and dump in the world holds these. A failure here is never the test's fault."""
    pinned = {
        "a": 0xD24EC4F1A98C6E5B,
        "abc": 0x44BC2CF5AD770999,
        "Nobody inspects the spammish repetition": 0xFBCEA83C8A378BF1,
        "007": 0xB19E5C56F2BCF864,
        "12e45678": 0x896A073B7260B634,
        "Zürich": 0x85F1DEBCBB1A8279,
        "18446744073709551616": 0x06C54E6E2DE7459B,
        "18446744073709551615": 2**64 - 1,
        "-1": 2**64 - 1,
        "-9223372036854775808": 2**63,
        "9007199254740993": 2**53 + 1,
        "7.00": 7,
        "-0": 0,
    }
    assert {text: id_of(text) for text in pinned} == pinned


def test_the_id_of_a_cross_never_changes(tmp_path):
    result = read_text(tmp_path, "y,a,b\n1,7,9\n", sparse=[{"name": "ab", "cross": ["a", "b"]}])
    assert result.rows[0].ids == [[0x8AB95B5E08DC4954]]


def test_ids_agree_with_the_plain_rule():
    draws = random.Random(1)
    texts = ["".join(draws.choices("0123456789" * 3 + "-.+e:/", k=draws.randint(1, 15))) for _ in range(4000)]
    texts += ["".join(draws.choices("ab é€😀", k=size)) + "x" for size in range(100)]
    texts += [
        f"{sign}{edge + step}" for edge in (2**63, 2**64, 10**19) for step in (-1, 0, 1) for sign in "-+ "
    ]
    texts += [str(draws.getrandbits(bits)) for bits in range(1, 80) for _ in range(20)]
    assert ids_of(texts, by_value=False) == [[plain_id(text.strip())] for text in texts]


def test_seven_is_one_id_however_it_is_stored(tmp_path):
    types = [pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.decimal128(9, 2), pa.string()]
    arrays = [pa.array([Decimal(7)]).cast(kind) for kind in types] + [pa.array(["7"]).dictionary_encode()]
    assert [ids_of(array) for array in arrays] == [[[7]]] * 7
    assert ids_of([7, "7", 7.0, " 7.0", [7], b"7"]) == [[7]] * 6
    lines = "".join(json.dumps({"y": 1, "x": seven}) + "\n" for seven in (7, "7", 7.0, [7]))
    assert [row.ids for row in read_text(tmp_path, lines, sparse="x").rows] == [[[7]]] * 4


def test_an_empty_text_is_no_id():
    assert ids_of(["", "a", " ", "-", ""]) == [[], [plain_id("a")], [], [plain_id("-")], []]


def test_in_an_older_model_other_types_are_the_ids_of_their_text():
    ids_of = partial(reading.ids_of, by_value=False)
    assert ids_of([3.9, -2.0, None]) == [[plain_id("3.9")], [2**64 - 2], []]
    assert ids_of(np.array([3.9], np.float32)) == [[plain_id("3.9")]]
    assert ids_of([True, False]) == [[plain_id("true")], [plain_id("false")]]
    assert ids_of([2**64 - 1, -1, None, 2**70]) == [[2**64 - 1], [2**64 - 1], [], [plain_id(str(2**70))]]
    assert ids_of(np.array(["2024-01-01T10:00"], "datetime64[ms]")) == [[plain_id("2024-01-01 10:00:00")]]


@pytest.mark.parametrize("value", [2.0**53 + 2, -1e19, "9007199254740994.0"])
def test_a_float_that_has_lost_digits_is_no_id(value):
    assert ids_of([2.0**53]) == [[2**53]]
    with pytest.raises(UserError, match=r'row 1 of the input: column "x" holds .* lost digits'):
        ids_of([value])


@pytest.mark.parametrize(
    ("text", "reason"),
    [("12x", "not a plain decimal"), ("007", "not a plain decimal"), (str(2**64), "does not fit 64 bits")],
)
def test_a_numeric_format_takes_no_text_for_an_id(tmp_path, text, reason):
    result = read_text(tmp_path, f"1 1 1 5\n1 0 1 {text}\n", columns=["y", "x"], sparse="x")
    assert len(result.rows) == 1 and f'column "x" holds "{text}"' in result.bad[0].reason
    assert reason in result.bad[0].reason


def test_numbers_round_as_python_rounds_them():
    draws = random.Random(2)
    texts = ["0", "-0", ".5", "5.", "+1.5", "1E3", "1e-400", "0e999", "0." + "0" * 60 + "1e60", "1" * 38]
    for _ in range(4000):
        low, high = struct.unpack("ff", struct.pack("II", bits := draws.randrange(0x7F7FFFFF), bits + 1))
        middle = (low + high) / 2  # where the least error in the float64 would change the float32
        texts += [repr(middle), repr(-float(np.nextafter(middle, 0))), f"{middle:.25e}", f"{low:.7g}"]
        texts += [f"{draws.uniform(-1, 1) * 10 ** draws.randint(0, 9):.{draws.randint(0, 12)}f}"]
    reader = Reader(settings(dense="x"), batch_size=1)
    numbers = np.array([float(text) for text in texts])
    assert reader.from_columns({"x": texts}).dense.tobytes() == numbers.astype(np.float32).tobytes()
    assert reader.from_columns({"x": numbers}).dense.tobytes() == numbers.astype(np.float32).tobytes()


@pytest.mark.parametrize(
    "text",
    ["n/a?", "nano", "inf", "-", ".", "1.2.3", "1e", "1e+", "e5", "--1", "1 2", "0x10", "1_000", "1 000"],
)
def test_what_is_no_number_is_a_bad_row(tmp_path, text):
    result = read_text(tmp_path, f"y,price\n1,2\n1,{text}\n", dense="price")
    assert [bad[1:] for bad in result.bad] == [(3, f'column "price" holds "{text}", which is not a number')]


def test_labels_may_be_words(tmp_path):
    result = read_text(tmp_path, "y,x\ntrue,1\nFALSE,1\nYes,1\nno,1\n+1,1\n,1\nmaybe,1\n", dense="x")
    assert [row.label for row in result.rows] == [1, 0, 1, 0, 1]
    assert result.bad[0].reason == NO_LABEL and len(result.bad) == 2
