"""With default settings a value has one id, by the rules that the manual states."""

import io
import random
import re
import struct

import numpy as np
import pandas as pd
import pytest
import xxhash

from ps_trainer.data.reader import Reader
from ps_trainer.data.requests import RequestReader
from ps_trainer.errors import UserError
from tests.data.reading import ids_of, read_text, settings


def hashed(text):
    return xxhash.xxh64_intdigest(text.encode())


def bits(number):
    return struct.unpack("Q", struct.pack("d", number))[0]


@pytest.mark.parametrize(
    ("values", "ids"),
    [
        ([True, "True", "true", " TRUE", 1], [1]),
        ([False, "False", "0"], [0]),
        (["1.50", "1.5", 1.5, np.float32(1.5), "+15e-1", "1.500000000000000000e+00"], [bits(1.5)]),
        (["01234", 1234, 1234.0, "+1234", "1.234E3", "0" * 30 + "1234"], [1234]),
        (["2024-02-29", "2024-02-29T01:00:00+01:00", pd.Timestamp("2024-02-29")], [1709164800 * 10**6]),
        (["Z\u00fcrich", "Zu\u0308rich", "['Zu\\u0308rich']"], [0x85F1DEBCBB1A8279]),
        (["[3, 7]", "[3 7]", "['03', '7']", [3, 7]], [3, 7]),
        (["NaN", float("nan"), "[]"], []),
    ],
)
def test_all_spellings_of_a_value_are_one_id(values, ids, caplog):
    assert [ids_of([value]) for value in values] == [[ids]] * len(values)
    assert not caplog.messages


def test_text_that_only_looks_like_a_value_is_hashed():
    texts = ["12e45678", "1e5", "123e-4567", "1.2.3", "1.5e", "2024-01-01-0001", "[a] b [c]", "(3, 7)", "no"]
    assert ids_of(texts) == [[hashed(text)] for text in texts]


def test_numbers_agree_with_the_manuals_rule():
    def by_the_manual(text):
        if re.fullmatch(r"[-+]?\d+(\.0+)?", text):
            return int(text.partition(".")[0]) % 2**64
        is_number = re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d\d?)?|\d+e[-+]\d\d?)", text)
        if not is_number or 0 < abs(number := float(text)) < 1e-50:
            return hashed(text)
        if abs(number) >= 2**53:
            return None
        return int(number) % 2**64 if number.is_integer() else bits(number)

    draws = random.Random(1)
    texts = ["".join(draws.choices("0123456789" + "0-.+e" * 2, k=draws.randint(1, 9))) for _ in range(20_000)]
    texts += [repr(draws.random() * 10 ** draws.randint(-30, 14)) for _ in range(2000)]
    texts = [text for text in texts if by_the_manual(text) is not None]
    assert ids_of(texts) == [[by_the_manual(text)] for text in texts]


@pytest.mark.parametrize("kind", [None, "text", "number"])
def test_a_file_that_pandas_has_read_gives_the_same_ids(tmp_path, kind):
    content, sparse = "y,x,z\n1,01234,e\u0301\n0,,\u00e9\n", [{"name": each, "type": kind} for each in "xz"]
    of_frame = Reader(settings(sparse=sparse), batch_size=1).from_columns(pd.read_csv(io.StringIO(content)))
    of_file = read_text(tmp_path, content, sparse=sparse).joined
    assert of_file.ids.tolist() == of_frame.ids.tolist() == [1234, hashed("\u00e9"), hashed("\u00e9")]


@pytest.mark.parametrize("kind", [None, "text"])
def test_a_float32_that_has_lost_digits_is_refused(kind):
    assert ids_of(np.array([2**24 - 1], np.float32), type=kind) == [[2**24 - 1]]
    with pytest.raises(UserError, match="a float that has lost digits"):
        ids_of(np.array([2**24 + 1], np.float32), type=kind)


def test_versions_are_not_merged_in_silence(tmp_path):
    content, as_text = "y,v\n1,1.1\n0,1.9\n0,1.10\n", {"name": "v", "type": "text"}
    with pytest.raises(UserError, match=r'"v" holds both 1\.1 and 1\.10\. Give its feature `type: text`'):
        read_text(tmp_path, content, sparse="v")
    assert len(read_text(tmp_path, "y,v\n1,1.10\n0,2.1\n0,1.50\n0,1.5\n", sparse="v").rows) == 4
    ids = read_text(tmp_path, content, sparse=as_text).joined.ids
    assert ids.tolist() == [hashed("1.1"), hashed("1.9"), hashed("1.10")]
    for rows in [{"v": 1.1}], pd.DataFrame({"v": [1.1]}):
        with pytest.raises(UserError, match=r"holds the float 1\.1, but has `type: text`"):
            RequestReader(settings(sparse=as_text)).read(rows)


def test_the_words_of_a_config_are_read_as_cells_are():
    assert ids_of(["a [PAD]", ["[PAD]", "a"]], separator=" ", padding="[PAD]") == [[hashed("a")]] * 2
    assert ids_of([None, "False"], missing="false") == [[0], [0]]
    reader = Reader(settings(sparse="x", missing_words=["00000", "1970-01-02", "\u00e9"]), batch_size=1)
    assert reader.from_columns({"x": ["0", "1970-01-02 00:00", "e\u0301", "5"]}).ids.tolist() == [5]


def test_a_bad_cell_beside_decomposed_text_is_named(tmp_path):
    result = read_text(tmp_path, "y,x\n1,e\u0301\n0,".encode() + b"a\xff\n", sparse="x")
    assert result.joined.ids.tolist() == [hashed("\u00e9")]
    assert r'holds "a\xff", which is not UTF-8' in result.bad[0].reason


def test_a_slice_of_a_feature_is_named_by_its_value(tmp_path):
    content = "y,x\n1,True\n1,1.50\n1,e\u0301\n1,2024-01-01 10:00\n1,-3\n"
    breakdown = read_text(tmp_path, content, sparse="x", slices=["x"]).joined.breakdown
    names = [breakdown.names[id_] for id_ in breakdown.slices[:, 0].tolist()]
    assert names == ["true", "1.5", "\u00e9", "2024-01-01T10:00:00", "-3"]
