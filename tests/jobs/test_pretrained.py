"""`init_from`: a table that starts from a file of ids and vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

from tests.jobs import faults

VECTORS = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)


def start_from(site, columns, **own):
    pq.write_table(pa.table(columns), site.folder / "items.parquet")
    item = {"name": "item", "init_from": "items.parquet", "dim": 4, **own}
    site.settings["data.sparse"] = ["user", item, {"name": "tags", "separator": "|"}]


@pytest.mark.parametrize("strategy", ["async", "sync", "geo"])
def test_a_frozen_table_keeps_the_files_vectors_and_needs_the_file_only_once(site, strategy):
    start_from(site, {"id": np.arange(60), "embedding": VECTORS.astype(float).tolist()})
    site.settings |= {"train.strategy": strategy, "train.freeze": "item", "cluster.servers": 2}
    site.write_days(1, 200, 100)
    site.train_until(faults.RECORD, 1)
    (site.folder / "items.parquet").unlink()
    site.command("check", site.write_config())
    site.train()
    state = site.state()
    np.testing.assert_array_equal(state["item/weights"], VECTORS)
    assert (state["item/shows"][:40].sum(), state["item/shows"][40:].sum()) == (1200, 0)


def test_what_export_writes_starts_another_job_and_a_table_that_is_added_later(sites):
    def name_items(columns):
        columns["item"] = [f"film {item}" for item in columns["item"]]

    first, second = sites(), sites()
    for site in (first, second):
        site.write_days(1, 300, edits=dict.fromkeys(range(4), name_items))
    second.settings["data.sparse"] = ["user"]
    for site in (first, second):
        site.train()
    first.command("export", "output", "--feature", "item", "--out", second.folder / "items.parquet")
    second.settings["data.sparse"] = [
        "user",
        {"name": "item", "init_from": "items.parquet", "expire_days": 2},
    ]
    second.write_days(2)
    assert 'table "item" is new and starts from its init_from' in second.train()
    for column in ("id", "weights"):
        np.testing.assert_array_equal(second.state()[f"item/{column}"], first.state()[f"item/{column}"])


def test_text_ids_are_read_as_in_the_data_and_the_table_goes_on_learning(site):
    start_from(
        site,
        {"id": ["7", "new film"], "embedding": pa.array(VECTORS[:2].tolist(), pa.list_(pa.float32(), 4))},
    )
    site.write_days(1, 300)
    site.train()
    state = site.state()
    weights = dict(zip(state["item/id"].tolist(), state["item/weights"], strict=True))
    np.testing.assert_array_equal(weights[xxhash.xxh64_intdigest(b"new film")], VECTORS[1])
    assert (
        0 < np.abs(weights[7] - VECTORS[0])[1:].max() < 0.2
    )  # the first is the id's own weight, and moves most


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"id": [1], "embedding": [[1.0, 2.0]]},
            "have 2 numbers, but the table's dim is 4; remove the feature's `dim`",
        ),
        ({"id": [1, 2], "embedding": [[1.0] * 4, None]}, "have 0 and 4 numbers"),
        ({"id": [1], "embedding": [[1.0, None, 1.0, 1.0]]}, "holds a null, a NaN or an infinity"),
        ({"id": [1], "embedding": ["1 2 3 4"]}, "must hold lists of numbers"),
        ({"id": [1], "embeddings": [[1.0] * 4]}, 'no column "embedding"; did you mean "embeddings"?'),
        ({"id": [1, None], "embedding": [[1.0] * 4] * 2}, "must hold one id in each row"),
        ({"id": ["1", "1.0"], "embedding": [[1.0] * 4] * 2}, "has some ids twice"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(site, columns, message):
    start_from(site, columns)
    site.write_days(1, 10)
    console = site.command("check", site.write_config(), expect=2)
    assert "data.sparse[item].init_from: " in console
    assert message in console


def test_a_missing_file_and_two_files_for_one_table_are_refused(site):
    site.write_days(1, 10)
    site.settings["data.sparse"] = [{"name": "item", "init_from": "nothing.parquet"}]
    assert "nothing.parquet" in site.train(expect=2)
    site.settings["data.sparse"] += [{"name": "user", "table": "item", "init_from": "other.parquet"}]
    assert 'the table "item" has init_from twice' in site.train(expect=2)


@pytest.mark.parametrize(("dim", "dtype"), [(4, "float32"), (1027, "float32"), (1027, "float16")])
def test_the_file_sets_the_dim_and_its_large_numbers_are_not_clipped(site, dim, dtype):
    vectors = np.random.default_rng(0).integers(-40, 40, (40, dim)).astype(np.float32)
    start_from(site, {"id": np.arange(40), "embedding": vectors.tolist()}, dtype=dtype)
    del site.settings["data.sparse"][1]["dim"]
    site.settings["embedding.optimizer"] = {"name": "sgd", "lr": 1e-6}
    site.write_days(1, 64)
    site.train()
    (site.folder / "items.parquet").unlink()
    site.write_days(2, 64)
    site.train()
    weights = site.state()["item/weights"]
    np.testing.assert_allclose(weights, vectors, atol=0.1)
    assert (weights != vectors).any()


def test_the_first_number_of_a_frozen_vector_adds_no_noise_and_thawing_changes_no_score(site):
    vectors = np.column_stack([3 * VECTORS[:40, 0], VECTORS[:40, 1:] / 10])
    start_from(site, {"id": np.arange(40), "embedding": vectors.tolist()})
    site.settings |= {"train.freeze": "item", "train.strategy": "sync"}
    site.write_days(1, 600)
    site.train()
    assert site.passes("auc")[-1] > 0.75
    site.settings["train.freeze"] = []
    site.write_days(2, 600)
    site.train()
    assert min(site.passes("auc")[3:]) > 0.75
