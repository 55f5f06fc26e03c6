"""Vectors, `/retrieve` and recall over a catalogue, each against an exact search that is written out here."""

import json
import pickle
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.stats import rankdata

import ps_trainer
from ps_trainer import Predictor, UserError
from ps_trainer.serving.http.retrieve import Retriever
from ps_trainer.serving.retrieval.catalogue import read_catalogue
from ps_trainer.serving.retrieval.following import CatalogueFollower
from ps_trainer.serving.retrieval.index import ItemIndex
from ps_trainer.store.output import Output
from ps_trainer.store.requests import submit
from ps_trainer.store.rollback import Rollback
from ps_trainer.table.system.memory import Pages, SharedPages
from tests.jobs.harness import Site
from tests.serving.http.running import RunningServer
from tests.waiting import wait_until

ITEMS = pd.DataFrame({"item": [f"é{number}" for number in range(120)], "price": np.arange(120) % 7})
ITEMS["shop"] = np.arange(120) % 3
QUERY = {"user": 7, "tags": ["é3", "é5"], "device": 1}


def add_items(columns):
    """Low numbers are popular, and a user takes items of one parity."""
    rng, users = np.random.default_rng(columns["row"][0]), np.array(columns["user"])
    chosen = ITEMS.iloc[(60 * rng.random(len(users)) ** 2).astype(int) * 2 + users % 2]
    columns |= chosen.to_dict("list") | {"device": (users % 2).tolist()}
    columns["tags"] = ["|".join(f"é{tag}" for tag in cell.split("|") if tag) for cell in columns["tags"]]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """On the second day, each tower gains a feature."""
    site = Site(tmp_path_factory.mktemp("retrieval"), traces=False)
    site.write_days(2, 600, edits=dict.fromkeys(range(8), add_items), users=20)
    site.settings |= {"train.strategy": "sync", "train.batch_size": 100, "model.name": "two_tower"}
    site.settings |= {"embedding.stats": [float("inf")], "retention.dumps": 20, "retention.checkpoints": 20}
    sparse = ["user", "item", {"name": "tags", "separator": "|", "table": "item"}]
    for days, of_user, of_item in (1, [], []), (2, ["device"], ["shop"]):
        towers = {"user": ["user", "tags", *of_user], "item": ["item", "price", *of_item]}
        site.settings |= {"passes.days": f"20240101+{days}", "model.args": {"towers": towers}}
        site.settings["data.sparse"] = sparse + of_user + of_item
        site.train()
    ITEMS.to_csv(site.folder / "items.csv", index=False)
    return site


@pytest.fixture(scope="module")
def predictor(site):
    return Predictor(site.folder / "output")


@pytest.fixture(scope="module")
def model(predictor):
    return predictor._follower.model


def assert_is_best(reply, predictor, query, k, items=ITEMS):
    scores = pd.Series(predictor.embed(items, "item") @ predictor.embed([query], "user")[0], items["item"])
    assert_allclose(reply["scores"], scores.nlargest(k), atol=1e-4)
    assert_allclose(reply["scores"], scores[reply["items"]], atol=1e-4)


def test_the_product_of_two_vectors_is_the_logit_of_the_score(site, predictor):
    queries, items = predictor.embed([QUERY], tower="user"), predictor.embed(ITEMS, tower="item")
    assert (queries.shape, items.shape, items.dtype) == ((1, 32), (120, 32), np.float32)
    scores = predictor.predict(ITEMS, QUERY)
    assert_allclose(items @ queries[0], np.log(scores / (1 - scores)), atol=1e-4)
    for form in ITEMS.to_dict("records"), site.folder / "items.csv":
        assert_allclose(predictor.embed(form, "item"), items, atol=1e-5)
    assert predictor.embed([], "item").shape == (0, 32)
    with pytest.raises(UserError, match='there is no tower "query"; choose from user, item'):
        predictor.embed([QUERY], "query")
    with pytest.raises(UserError, match='there is no column "tags"'):
        predictor.embed([{"user": 7}], "user")


def retriever(model, path):
    answer = Retriever(model, ItemIndex(model, read_catalogue(model, path), Pages)).answer
    return lambda **body: answer(json.dumps(body).encode()).reply


def test_excluded_items_are_left_out_and_the_next_best_take_their_places(site, predictor, model):
    ask = retriever(model, site.folder / "items.csv")
    assert_is_best(first := ask(context=QUERY), predictor, QUERY, 10)
    rest = ITEMS[~ITEMS["item"].isin(first["items"][:7])]
    for k in 5, 1000:
        assert_is_best(ask(context=QUERY, k=k, exclude=[*first["items"][:7], 3]), predictor, QUERY, k, rest)
    assert ask(context=QUERY, exclude=list(ITEMS["item"]))["items"] == []


def test_items_that_are_stored_as_integers_come_back_as_those(model, tmp_path):
    ITEMS[:3].assign(item=np.array([2**64 - 1, 5, 6], np.uint64)).to_parquet(tmp_path / "items.parquet")
    found = retriever(model, tmp_path / "items.parquet")(context=QUERY, exclude=["5"])
    assert sorted(found["items"]) == [6, 2**64 - 1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"context": {"usr": 7, "tags": []}}, '^context: there is no column "user"; did you mean "usr"'),
        ({"context": QUERY | {"user": {}}}, '^context: column "user" holds'),
        ({"context": QUERY, "k": 0}, r">= 1 - at `\$.k`"),
        ({"context": QUERY, "k": 1001}, r"<= 1000 - at `\$.k`"),
        ({"context": QUERY, "exclude": "é1"}, r"at `\$.exclude`"),
        ({"context": QUERY, "exclude": [1] * 10_001}, "length <= 10000"),
        ({"rows": [QUERY]}, "unknown field `rows`"),
    ],
)
def test_a_wrong_query_is_told_why(site, model, body, message):
    with pytest.raises(UserError, match=message):
        retriever(model, site.folder / "items.csv")(**body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,price\n7,1\na,2\n007,3\n", 'two rows have the same item, "7" and "007"'),
        ('item,price\n"[1, 2]",1\n', 'column "item" holds lists'),
        ("item,price\na,1\nb,dear\n", 'line 3: column "price" holds "dear"'),
        ("item,cost\na,1\n", 'there is no column "price"'),
        ("item,price\n", "lists no items"),
    ],
)
def test_a_wrong_catalogue_is_told_why(model, tmp_path, text, message):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_catalogue(model, tmp_path / "items.csv")


def test_a_row_without_an_id_is_left_out_with_a_warning(model, tmp_path, caplog):
    (tmp_path / "items.csv").write_text("item,price,shop\na,1,1\n,,\nb,2,1\n")
    assert sorted(retriever(model, tmp_path / "items.csv")(context=QUERY)["items"]) == ["a", "b"]
    assert 'rows without a value for "item" are left out: 1' in caplog.text


def test_a_broken_catalogue_holds_back_no_dump(site, model, tmp_path):
    follower = CatalogueFollower(str(path := shutil.copy(site.folder / "items.csv", tmp_path)), Pages)
    first, older = (
        follower.index_for(model),
        Predictor(site.folder / "output", at="20240102/2")._follower.model,
    )
    for spoil in (lambda: ITEMS[["item"]].to_csv(path)), (tmp_path / "items.csv").unlink:
        spoil()
        assert follower.index_for(older) is not first and follower.index_for(older).size == 120
        assert "items.csv" in follower.problem
    ITEMS[:9].to_csv(path)
    assert follower.index_for(older).size == 9 and not follower.problem
    assert follower.index_for(older) is follower.index_for(older)


@pytest.mark.parametrize("dim", [7, 257])
def test_a_large_catalogue_is_searched_by_its_codes_in_any_process(monkeypatch, dim):
    monkeypatch.setattr("ps_trainer.serving.retrieval.index._MOST_EXACT", 1000)
    monkeypatch.setattr("ps_trainer.serving.retrieval.index._CANDIDATES", 100)
    rng, ids = np.random.default_rng(0), np.arange(3000, dtype=np.uint64)
    vectors = (rng.normal(1, 1, (3000, dim)) * rng.lognormal(0, 0.3, (3000, 1))).astype(np.float32)
    names = pa.array(map(str, ids), pa.large_string())
    catalogue = SimpleNamespace(
        ids=ids, names=names, has_numbers=True, vectors=lambda _: np.split(vectors, 3)
    )
    index = ItemIndex(None, catalogue, SharedPages)
    sent = pickle.dumps(index)
    assert len(sent) < vectors.nbytes / 2
    index, found = pickle.loads(sent), 0
    for query in rng.normal(0, 1, (20, dim)).astype(np.float32):
        best = np.argsort(-vectors @ query)
        items, scores = index.search(query, 10, ids[best[:20]])
        assert_allclose(scores, vectors[items] @ query, atol=1e-4)
        found += len(set(items).intersection(best[20:30].tolist()))
    assert found >= 0.9 * 200


def test_recall_is_over_the_whole_catalogue_and_stands_beside_the_popular_items(site, predictor, monkeypatch):
    monkeypatch.setattr("ps_trainer.serving.retrieval.recall._ITEMS_AT_ONCE", 16)
    unknown = pd.DataFrame({"item": ["x", "y", "z"], "price": 1, "shop": 1})  # these tie
    listed = pd.concat([ITEMS[1:], unknown], ignore_index=True)
    listed.to_parquet(path := site.folder / "listed.parquet")
    log = pd.concat(pd.DataFrame(site.columns(index)) for index in range(8))
    rows = log[-600:].assign(item=lambda rows: rows["item"].where(np.arange(600) % 20 > 0, "y"))
    found = ps_trainer.evaluate(site.folder / "output", rows, items=path)

    queries = rows[rows["click"] == 1]
    place = pd.Index(listed["item"]).get_indexer(queries["item"])
    scores = predictor.embed(queries, "user").astype(float) @ predictor.embed(listed, "item").T
    clicks = log.groupby("item")["click"].sum().reindex(listed["item"], fill_value=0)
    ours = rankdata(-scores.round(5), axis=1)[np.arange(len(place)), place]
    for k in 1, 10, 50:
        for name, ranks in ("recall", ours), ("popular_recall", rankdata(-clicks)[place]):
            assert found[f"{name}_at_{k}"] == pytest.approx(np.mean((ranks <= k) & (place >= 0)), abs=0.004)
    assert found["items"] == 122 and found["unlisted"] == pytest.approx(np.mean(place < 0)) != 0
    shown = site.command("evaluate", "output", site.partition(7), "--items", path)
    assert "popular_recall_at_10  0." in shown


def test_a_server_follows_dumps_both_ways_and_the_catalogue_without_mixing_them(site, tmp_path):
    output = shutil.copytree(site.folder / "output", tmp_path / "output")
    records = (output / "donefile.txt").read_bytes().splitlines(keepends=True)
    (output / "donefile.txt").write_bytes(records[0])
    items, query, replies = ITEMS.drop(columns="shop"), {"user": 7, "tags": []}, {}  # as on the first day
    items.to_csv(tmp_path / "items.csv", index=False)
    with closing(RunningServer(output, tmp_path / "log", "--items", tmp_path / "items.csv")) as server:
        server.wait_for_log("serving the dump")

        def ask(k=5):
            status, reply = server.call("/retrieve", {"context": query, "k": k})
            assert status == 200
            replies[json.dumps(reply)] = reply
            return reply

        for first, stop, dump in (1, 3, "20240101/3"), (3, 8, "20240102/4"):
            with (output / "donefile.txt").open("ab") as donefile:
                donefile.write(b"".join(records[first:stop]))
            wait_until(lambda dump=dump: ask()["dump"] == dump)
        for reply in replies.values():
            assert_is_best(reply, Predictor(output, at=reply["dump"]), query, 5, items)
        submit(Output(output), Rollback("20240101/2"))
        wait_until(lambda: ask() and "dump_info 20240101/2" in server.metrics())
        assert_is_best(ask(), Predictor(output), query, 5, items)

        items[:3].to_csv(tmp_path / "new.csv", index=False)
        (tmp_path / "new.csv").rename(tmp_path / "items.csv")
        wait_until(lambda: server.metrics()["items"] == 3)
        assert sorted(ask()["items"]) == ["é0", "é1", "é2"]
        assert server.metrics()["lacking_requests_total 127.0.0.1  device"] > 0


def test_a_server_with_a_wrong_catalogue_does_not_start(site):
    console = site.launch("serve", "output", "--port=0", "--processes=1", "--items=none.csv").wait(2)
    assert "error: --items: none.csv does not exist" in console
