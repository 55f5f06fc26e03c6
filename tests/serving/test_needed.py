"""Commands that hold only the keys of their own rows, against the same commands with the whole dump."""

import shutil

import pandas as pd
import pytest

from ps_trainer import UserError, evaluate
from ps_trainer.serving import dumps, needed
from ps_trainer.serving.dumps import DumpFollower
from ps_trainer.serving.files import rows_in
from ps_trainer.store.rows import DELETED
from ps_trainer.store.snapshot import read_chain
from tests.compatibility.test_stored_outputs import FIXTURES, name_of
from tests.jobs.harness import Site
from tests.serving.publishing import Publisher
from tests.table.driving import make_keys, push


@pytest.fixture
def loaded(monkeypatch):
    """Every dump counts as large. The list gets those that are loaded."""
    found, load = [], dumps.load_dump
    monkeypatch.setattr(needed, "_LARGE_BYTES", 0)
    monkeypatch.setattr(dumps, "load_dump", lambda *given: found.append(load(*given)) or found[-1])
    return found


def held(dump):
    return sum(len(layer) for layers in dump.tables for layer in layers)


def assert_same_as_with_all_keys(site, loaded, *arguments):
    """Returns what the command printed."""

    def run():
        (out := site.folder / "out.csv").write_text("")
        return site.command(*arguments), out.read_bytes()

    with_some = run()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(needed, "_LARGE_BYTES", 1 << 40)
        assert run() == with_some
    assert held(loaded[-2]) < held(loaded[-1])
    return with_some[0]


def add_country(columns):
    columns["country"] = [user % 30 for user in columns["user"]]


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A float16 dump with deltas, evictions, pairs and a column that was added."""
    site = Site(tmp_path_factory.mktemp("needed"), traces=False)
    site.write_days(3, 300, edits=dict.fromkeys(range(12), add_country), users=3000)
    site.settings |= {"train.batch_size": 150, "train.rehearse": False, "cluster.servers": 2}
    site.settings |= {"embedding.max_keys": 800, "dump.dtype": "float16", "guard.action": "warn"}
    site.settings |= {"passes.days": "20240101+1", "retention.dumps": 20}
    site.train()
    site.settings["data.sparse"] += ["country", {"name": "place", "cross": ["item", "country"]}]
    site.settings["passes.days"] = "20240101..202401021800"
    site.train()
    chain = read_chain(site.output, site.records[-1].dump)
    assert len(chain) > 1 and any(info.role == DELETED for info in chain[-1].files)
    assert chain[-1].spec.pairs and chain[-1].spec.data.added
    rows = pd.DataFrame(site.columns(6))[:60]
    rows.to_csv(site.folder / "rows.csv", index=False)
    rows.drop(columns="country").to_csv(site.folder / "lacking.csv", index=False)
    rows.assign(item=rows["item"] + 100).to_csv(site.folder / "unknown.csv", index=False)
    rows.assign(price=["n/a?", *rows["price"][1:]]).to_csv(site.folder / "bad.csv", index=False)
    return site


@pytest.mark.parametrize(
    ("command", "warnings"),
    [
        ("evaluate output rows.csv bad.csv --json", 0),
        ("evaluate output rows.csv --at 20240101/3 --json", 0),
        ("features output rows.csv --json", 0),
        ("predict output lacking.csv --out out.csv", 1),
        ("predict output unknown.csv --out out.csv --spill-path .", 2),
        ("predict output bad.csv --out out.csv --skip-bad-rows", 1),
    ],
)
def test_a_command_gives_the_same_bits_and_each_warning_once(grown, loaded, command, warnings):
    assert len(assert_same_as_with_all_keys(grown, loaded, *command.split()).splitlines()) == 1 + warnings


@pytest.mark.parametrize("fixture", FIXTURES, ids=name_of)
def test_so_it_does_with_an_older_format(site, loaded, fixture):
    shutil.copytree(fixture, site.folder, dirs_exist_ok=True)
    rows = pd.read_csv(next(site.partition(3).glob("*.csv")), dtype=str)
    rows[:3].to_csv(site.folder / "rows.csv", index=False)
    assert_same_as_with_all_keys(site, loaded, "predict", "output", "rows.csv", "--out", "out.csv")
    if fixture.name == "two-towers":
        rows.drop_duplicates("item")[:15].to_csv(site.folder / "items.csv", index=False)
        for command in (
            "evaluate output rows.csv --items items.csv --json",
            "embed output items.csv --tower result --out out.csv",
        ):
            assert_same_as_with_all_keys(site, loaded, *command.split())


def rows_of(users):
    return {
        "user": list(users),
        "item": [0] * len(users),
        "price": [1] * len(users),
        "click": [1] * len(users),
    }


def test_the_keys_that_are_held_follow_from_the_rows_and_not_from_the_table(tmp_path, loaded):
    job = Publisher(tmp_path)
    for keys in (100, 10_000):
        push(job.servers, make_keys(range(keys)))
        job.commit()
        evaluate(tmp_path, rows_of(range(20)))
    assert list(map(held, loaded)) == [20, 20]
    evaluate(tmp_path, rows_of(range(20_000, 30_000)))
    assert (held(loaded[-1]), loaded[-1].needed) == (10_000, None)  # so many ids are not worth noting


def test_a_row_that_the_first_reading_did_not_have_gets_no_wrong_score(tmp_path, loaded):
    job, file = Publisher(tmp_path / "output"), tmp_path / "rows.csv"
    push(job.servers, make_keys(range(100)))
    job.commit()

    def read(model):
        return rows_in(model, model.spec.data, [file])

    pd.DataFrame(rows_of([1, 2])).to_csv(file)
    model = DumpFollower(job.output, only_for=read).model
    pd.DataFrame(rows_of([1, 2, 3])).to_csv(file)
    with pytest.raises(UserError, match="the rows changed between two readings"):
        model.score(next(read(model)))


@pytest.mark.parametrize("dump_every", [1, 4])
def test_server_0_scores_with_a_large_served_dump_as_with_a_small_one(sites, loaded, monkeypatch, dump_every):
    def flip(columns):
        columns["click"] = [1 - each for each in columns["click"]]

    found = []
    for large_bytes in (1 << 40, 0):
        monkeypatch.setattr(needed, "_LARGE_BYTES", large_bytes)
        site = sites()
        site.settings |= {"train.strategy": "sync", "train.batch_size": 500, "train.rehearse": False}
        site.settings |= {"passes.dump_every": dump_every, "embedding.pairs": []}
        site.settings |= {"guard.min_auc": 0.5, "guard.warmup_passes": 3}
        site.write_days(2, 1000, edits={5: flip}, users=100_000)
        loaded.clear()
        site.train()
        found.append([site.passes(key) for key in ("auc", "logloss", "published")])
    assert found[0] == found[1]
    assert loaded and all(bool(dump.needed) == (dump_every == 1) for dump in loaded)
