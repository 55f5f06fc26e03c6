import numpy as np
import pytest

from ps_trainer.data.rows import Rows
from tests.table.driving import make_config
from worker.rate_shares import RateShares


@pytest.mark.parametrize(
    ("features", "ids", "shares"),
    [
        (["a", "b"], [1, 9], [1, 1]),
        (list("abcdefghijklmnopqrst"), [1] * 20, [0.5] * 20),
        (["a", "b", "bag"], [1, 1, 80], [1, 1, 0.1]),
        (["a", {"name": "bag", "pooling": "mean"}], [1, 80], [1, 1]),
        (["a", {"name": "bag", "optimizer": {"lr": 0.07}}], [1, 80], [1, 9 / 80]),
        (["a", {"name": "b", "table": "a"}], [15, 5], [0.5]),
    ],
)
def test_a_rows_ids_share_ten_full_steps_whether_or_not_the_config_names_the_rate(features, ids, shares):
    offsets = np.cumsum([0, *ids, *ids])
    rows = Rows(np.zeros((2, 1)), np.zeros((2, 0)), np.zeros(offsets[-1], np.uint64), offsets)
    assert RateShares(make_config(features)).of(rows) == pytest.approx(shares)
