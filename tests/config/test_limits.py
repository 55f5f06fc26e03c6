"""An absurd config gets a message, and neither hangs nor ends in a traceback."""

import pandas as pd
import pytest

from ps_trainer.config import load
from ps_trainer.errors import UserError

DOUBLING = "".join(f"    a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGING = "".join(f"    a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
DEEPENING = "".join(f"    a{n + 1}: &a{n + 1} {'[' * 20}*a{n}{']' * 20}\n" for n in range(60))
ARGUMENTS = {
    "over the limit of 100,000 values": "    a0: &a0 1\n" + DOUBLING,
    "with all that each * stands for": "    a0: &a0 {x: 1}\n" + MERGING,
    "the list or group that it stands in": "    a: &a [*a]\n",
    "nested deeper than the limit of 32 levels": f"    a: {'[' * 5000}{']' * 5000}\n",
    "nested deeper": "    a0: &a0 1\n" + DEEPENING,
    "a value that cannot be read": f"    a: {'9' * 5000}\n",
    "larger than the limit of 1 MiB": "#" * 2**20,
}


@pytest.mark.parametrize("expected", ARGUMENTS)
def test_yaml_that_unfolds_without_end_is_refused(refused, expected):
    assert expected in refused(more="model:\n  args:\n" + ARGUMENTS[expected])


def test_an_ordinary_alias_works(loaded):
    assert loaded(more="model:\n  args: {a: &a [1, 2], b: *a}\n").model.args == {"a": [1, 2], "b": [1, 2]}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.dense=[{name: v, size: 1000000000}]", "data.dense[0].size: is 1000000000"),
        ("data.sparse.0.sequence=1000000000", "data.sparse[0].sequence: is 1000000000"),
        ("data.dense=[{name: v1..v200, size: 1000}]", "add up to over 100,000"),
        ("data.sparse=[a1..a9000, b1..b9000, c1..c9000]", "limit of 20,000 names"),
        ("embedding.admission_mb=1e9", "embedding.admission_mb"),
        ("data.split_mb=1e-6", "data.split_mb: 1e-06 is less than a row"),
        pytest.param(f"model.args.a={'[' * 5000}", "nested deeper", id="deep value"),
        pytest.param(f"model.args{'.a' * 5000}=1", "nested deeper", id="deep key"),
    ],
)
def test_an_absurd_value_is_refused(refused, override, expected):
    assert expected in refused(override)


def test_a_data_frame_is_no_path(loaded):
    with pytest.raises(UserError, match=r"data\.path: is a DataFrame, but must be text.*to_parquet"):
        load(loaded(), {"data.path": pd.DataFrame({"click": [0, 1]})})
