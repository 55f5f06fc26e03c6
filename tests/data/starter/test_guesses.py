"""What `init` makes of each kind of column."""

import random
import uuid

import numpy as np
import pandas as pd
import pytest

from ps_trainer.config import load
from ps_trainer.data.starter.text import starter_config
from ps_trainer.errors import UserError
from tests.data.reading import read

draws = random.Random()
ROWS = 400


@pytest.fixture
def start(tmp_path):
    """Runs `init` on a file, checks that the config reads all of it, and returns its data and its text."""
    draws.seed(1)

    def run(path, label=None):
        (tmp_path / "job.yaml").write_text(text := starter_config(str(path), label))
        config = load(tmp_path / "job.yaml")
        result = read(path, config.dataset)
        assert len(result.rows) == ROWS and not result.bad and not any(config.dataset.regressions)
        return config.data, text

    return run


def log(**makers):
    """A column is made by a function of the row's number and its label."""
    labels = [int(draws.random() < 0.25) for _ in range(ROWS)]
    columns = {name: [make(*row) for row in enumerate(labels)] for name, make in makers.items()}
    return pd.DataFrame({"click": labels, "user": [f"u{draws.randrange(30)}" for _ in labels], **columns})


def one_of(*values):
    return lambda *_: draws.choice(values)


def below(limit):
    return lambda *_: draws.randrange(limit)


def joined(separator, make):
    return lambda *_: separator.join(str(make()) for _ in range(draws.randint(1, 5)))


def weighted(mark):
    return lambda: f"t{draws.randrange(9)}{mark}{draws.random():.2f}"


@pytest.mark.parametrize(
    ("name", "make", "kind", "keys"),
    [
        ("x", one_of(True, False, None), "sparse", {"type": "boolean"}),
        ("x", one_of(3, 41, None), "sparse", {"type": "number"}),
        ("x", one_of("12345678", "1.2345679E7"), "sparse", {"type": "number"}),
        ("x", one_of("2020-01-01 00:00:00+01:00", "2021-06-01 00:00:00"), "sparse", {"type": "time"}),
        ("x", joined(" ", below(50)), "sparse", {"separator": " "}),
        ("x", joined(" ", one_of("news", "sport", "food")), "sparse", {"separator": " "}),
        ("x", joined(", ", below(50)), "sparse", {"separator": ","}),
        ("x", joined(" ", weighted(":")), "sparse", {"separator": " ", "weight_separator": ":"}),
        ("x", joined("|", weighted("=")), "sparse", {"separator": "|", "weight_separator": "="}),
        ("x", one_of([], [3], [3, 7]), "sparse", {"brackets": True}),
        ("x", one_of({"a": 0.5}, {"a": 1.5, "b": 2}), "sparse", {"brackets": True, "weight_separator": ":"}),
        ("x", one_of("New York", "Los Angeles", "Oslo"), "sparse", {}),
        ("x", one_of("iPhone 12", "iPhone 13 Pro", "Pixel 7"), "sparse", {}),
        ("x", one_of("10:30", "ios:17.1"), "sparse", {}),
        ("item_id", below(10**6), "sparse", {}),
        ("x", lambda *_: [draws.random(), draws.random()], "dense", {"brackets": True, "size": 2}),
        ("x", one_of("0.5", "1.25", "NaN"), "dense", {}),
        ("x", one_of("0.5", "1.25", "?", "inf"), "dense", {}),
        ("basketValue", below(5000), "dense", {}),
        ("x", lambda _, label: draws.randrange(900) + 300 * label, "dense", {}),
    ],
)
def test_a_feature_gets_the_keys_that_read_it(tmp_path, start, name, make, kind, keys):
    log(**{name: make}).to_csv(tmp_path / "log.csv", index=False)
    feature = getattr(start(tmp_path / "log.csv")[0], kind)[-1]
    assert feature.model_dump(exclude_defaults=True) == {"name": name, **keys}


@pytest.mark.parametrize(
    ("name", "make", "reason"),
    [
        ("converted", below(2), "it looks like another label"),
        ("watch_time_ms", below(9000), "by its name, it is known only after the label"),
        ("x", lambda _, label: label * draws.randint(0, 500), "it has one value wherever the label is 0"),
        ("x", lambda _, label: "won" if label else "lost", "it has one value wherever the label is 0"),
        ("x", lambda _, label: label + draws.random(), "by itself it predicts the label"),
        ("seen_at", lambda row, _: 1704067200000 + 1300 * row, "a time"),
        ("x", lambda *_: float(np.float32(draws.randrange(2**25, 2**26))), "its ids were saved as floats"),
        ("x", lambda *_: float(draws.randrange(2**60)), "its ids were saved as floats"),
        ("price", one_of("$1,200.50", "$3.00"), "its numbers have units"),
    ],
)
def test_a_column_that_would_mislead_is_left_out_with_the_reason(tmp_path, start, name, make, reason):
    log(**{name: make}).to_csv(tmp_path / "log.csv", index=False)
    data, text = start(tmp_path / "log.csv")
    assert [feature.name for feature in (*data.dense, *data.sparse)] == ["user"]
    assert f"# Not used: {name}: {reason}" in text


def test_ids_of_requests_and_rows_are_no_features(tmp_path, start):
    frame = log(
        reqId=lambda row, _: row // 5,
        impression_id=lambda row, _: 7 * row,
        token=lambda *_: uuid.UUID(int=draws.getrandbits(128)),
        auction=lambda row, _: f"a{row}",
    )
    frame.to_csv(tmp_path / "log.csv")
    data, _ = start(tmp_path / "log.csv")
    assert (data.group, data.keep) == ("reqId", ("impression_id", "token", "auction"))
    assert [feature.name for feature in (*data.dense, *data.sparse)] == ["user"]


def test_numbers_among_words_get_a_comment(tmp_path, start):
    log(cost=one_of("1.5", "free")).to_csv(tmp_path / "log.csv", index=False)
    assert "# Look at cost: it has both numbers and words such as 'free'" in start(tmp_path / "log.csv")[1]


def test_two_columns_of_truths_without_names_leave_the_label_open(tmp_path, start):
    log(x=one_of(True, False)).to_csv(path := tmp_path / "log.csv", index=False, header=False)
    with pytest.raises(UserError, match="name it with --label, from: column0, column2"):
        start(path)
    assert start(path, "column2")[0].label[0].name == "column2"


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
def test_numpys_text_has_a_label_of_classes(tmp_path, start, delimiter):
    frame = log(item=below(9), price=lambda *_: draws.random()).drop(columns="user")
    np.savetxt(path := tmp_path / "log", frame, delimiter=delimiter, header=delimiter.join(frame))
    data, _ = start(path)
    assert (data.label[0].name, data.dense[0].name, data.sparse[0].type) == ("click", "price", "number")


def test_a_libffm_field_of_one_index_with_varying_values_is_dense(tmp_path, start):
    lines = (f"{n % 2} 0:{n % 7}:1 1:100:{n % 11} 2:7:1 3:{n % 5}:{n / 9}\n" for n in range(ROWS))
    (tmp_path / "log").write_text("".join(lines))
    assert [feature.name for feature in start(tmp_path / "log")[0].dense] == ["1"]


def test_sparks_quotes_get_their_setting(tmp_path, start):
    log(x=one_of('a 32" screen, black', "lamp")).to_csv(path := tmp_path / "log.csv", index=False)
    assert start(path)[0].escape is None
    path.write_text(path.read_text().replace('""', '\\"'))
    assert start(path)[0].escape == "backslash"


def test_a_hive_folder_is_a_feature_unless_it_is_the_time(tmp_path, start):
    frame = log(country=one_of("de", "fr"), dt=one_of("2024-01-01", "2024-01-02"))
    frame.to_parquet(tmp_path / "logs", partition_cols=["country", "dt"])
    data, _ = start(tmp_path / "logs")
    assert [feature.name for feature in data.sparse] == ["user", "country"]
    assert data.path == tuple(f"{tmp_path}/logs/country={name}/dt=%Y-%m-%d" for name in ("de", "fr"))


def padded(filler, *, left=False):
    def make(*_):
        items = [draws.randint(1, 50) for _ in range(draws.randint(1, 6))]
        filling = [filler] * (6 - len(items))
        return filling + items if left else items + filling

    return make


def test_the_id_that_fills_lists_up_is_their_padding(tmp_path, start):
    def anywhere(*_):
        return [draws.randrange(3) for _ in range(draws.randint(2, 6))]

    log(right=padded(0), left=padded(-1, left=True), codes=anywhere).to_parquet(tmp_path / "rows")
    paddings = {each.name: each.padding for each in start(tmp_path / "rows")[0].sparse}
    assert paddings == {"user": None, "right": "0", "left": "-1", "codes": None}


def test_a_header_with_types_is_not_slot_text(tmp_path, start):
    frame = log(item_id=below(50), price=lambda *_: draws.random(), timestamp=lambda row, _: 1e9 + row)
    frame.columns = ["label:float", "user:token", "item_id:token", "price:float", "timestamp:float"]
    frame.to_csv(tmp_path / "rows", sep="\t", index=False)
    data, _ = start(tmp_path / "rows", "label:float")
    assert [each.name for each in (*data.sparse, *data.dense)] == [*frame.columns[1:4]]


def test_a_row_of_units_does_not_turn_numbers_into_ids(tmp_path):
    rows = "".join(f"{row % 2},u{row % 7},{row * 37 % 50 + 0.5},{row * 11 % 13}\n" for row in range(40))
    (path := tmp_path / "log.csv").write_text("click,user,depth,age\n,,m,years\n" + rows)
    (tmp_path / "job.yaml").write_text(starter_config(str(path), None))
    assert [each.name for each in load(tmp_path / "job.yaml").data.dense] == ["depth", "age"]


@pytest.mark.parametrize("gap", [" ", "\u00a0", "\u202f", "'", ","])
def test_numbers_with_gaps_between_thousands_do_not_become_ids(start, tmp_path, gap):
    frame = log(
        mileage=lambda *_: f"{draws.randrange(30_000):,}".replace(",", gap),
        seen=joined(" ", lambda: draws.randrange(100, 130)),
    )
    frame.to_csv(tmp_path / "log.csv", index=False)
    data, text = start(tmp_path / "log.csv")
    assert [each.name for each in data.sparse] == ["user", "seen"] and "thousands separators" in text


def test_versions_are_text(start, tmp_path):
    log(app=one_of("1.1", "1.9", "1.10"), os_version=one_of("17.2", "16.10")).to_csv(
        tmp_path / "log.csv", index=False
    )
    data, _ = start(tmp_path / "log.csv")
    assert [each.type for each in data.sparse] == [None, "text", "text"]
