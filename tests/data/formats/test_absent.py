"""A JSON Lines file is not scored without a feature that it misspells or never names."""

import gzip
import json

import pytest

from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.serving.files import read_rows
from tests.data.reading import settings

DATA = settings(sparse=["user", "coupon", "c1"])


def ids_in(path, rows, pack=bytes):
    path.write_bytes(pack("".join(json.dumps(row) + "\n" for row in rows).encode()))
    return [id_ for part in read_rows(DATA, path) for id_ in part.ids.tolist()]


def test_a_misspelt_feature_is_refused_in_a_file_of_any_size(tmp_path):
    with pytest.raises(UserError, match='no row has "user"; did you mean "usr"'):
        ids_in(tmp_path / "rows", [{"usr": 1, "coupon": 2, "c1": 3}])


def test_a_feature_that_many_rows_never_name_is_refused(tmp_path):
    with pytest.raises(UserError, match='none of 1,000 rows has "coupon"'):
        ids_in(tmp_path / "rows", [{"user": 1, "c1": 3}] * 1000)


def test_a_small_file_may_lack_a_rare_feature(tmp_path):
    assert ids_in(tmp_path / "rows", [{"user": 1, "country": "de", "c12": 5}] * 20) == [1] * 20


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("value", "ids"), [(7, [7]), (None, [])])
def test_a_feature_may_first_come_in_the_last_row(tmp_path, pack, value, ids):
    rows = [{"user": 1, "c1": None, "coupons": 0}] * 5000 + [{"coupon": value}]
    assert ids_in(tmp_path / "rows", rows, pack) == [1] * 5000 + ids


def test_a_longer_key_is_taken_for_a_rare_feature_only_among_many_rows(tmp_path):
    rows = [{"user": 1, "c1": None, "couponid": 7}]
    assert ids_in(tmp_path / "few", rows * 20) == [1] * 20
    (tmp_path / "many").write_text((json.dumps(rows[0]) + "\n") * 1000)
    reader = Reader(DATA, batch_size=10, training=False, labels_optional=True)
    with pytest.raises(UserError, match='no row has "coupon"; did you mean "couponid"'):
        next(
            reader.batches(Split(str(tmp_path / "many"), 0, size := (tmp_path / "many").stat().st_size, size))
        )
