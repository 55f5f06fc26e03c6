"""With no settings, a broken pass is not served, no row is lost, and the metrics are the served model's."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ps_trainer import Predictor
from tests.jobs import faults
from tests.jobs.faults import Meanwhile
from tests.jobs.harness import to_csv

WAIT = "passes.inputs.partitions:Partitions.wait"
EFFECTS = np.random.default_rng(0).normal(size=(2, 100)) * 1.2
BREAKS = {"flipped": lambda clicks: 1 - clicks, "zeros": np.zeros_like, "ones": np.ones_like}


def draw(seed, rows=3000, bias=-2.1):
    draws = np.random.default_rng(seed)
    user, item = draws.integers(0, 100, (2, rows))
    click = draws.logistic(size=rows) < EFFECTS[0, user] + EFFECTS[1, item] + bias
    return {"user": user, "item": item, "click": 1 * click}


def name(number):
    """Passes are a day long here, and count from 1."""
    return f"202401{number:02}/1"


def write(site, day, columns, folder="data"):
    path = site.folder / f"{folder}/202401{day + 1:02}"
    path.mkdir(parents=True)
    (path / "part.csv").write_text(to_csv({key: list(each) for key, each in columns.items()}))
    (path / "_SUCCESS").touch()


def days(site, count, edits={}, first=0, **options):  # noqa: B006
    """Sets the job to so many passes with default settings, and writes those from `first` on."""
    site.settings = {"output": "output", "passes.days": f"20240101+{count}"} | {
        key: value for key, value in site.settings.items() if key.startswith("model")
    }
    site.settings |= {"data.path": "data/%Y%m%d", "data.label": "click", "data.sparse": ["user", "item"]}
    site.settings |= {"retention.dumps": 24, "passes.minutes": 1440, "data.partition_minutes": 1440}
    for day in range(first, count):
        columns = draw(day, **options)
        write(site, day, columns | {"click": edits.get(day, np.asarray)(columns["click"])})


def served(site, rows, at=None):
    scores = Predictor(site.output.url, at=at).predict(
        {key: each for key, each in rows.items() if key != "click"}
    )
    return roc_auc_score(rows["click"], scores), scores.mean()


@pytest.mark.parametrize(("kind", "length"), [("flipped", 1), ("zeros", 1), ("ones", 4)])
def test_a_break_is_never_served_and_the_job_finds_its_way_back(site, kind, length):
    days(site, 18, dict.fromkeys(range(7, 7 + length), BREAKS[kind]))
    console, published, fresh = site.train(), site.passes("published"), draw(99)
    assert published[:7] == [True] * 7 and not any(published[7 : 7 + length]) and all(published[-3:])
    for number in np.flatnonzero(published)[6:] + 1:
        auc, rate = served(site, fresh, name(number))
        assert auc > 0.81 and rate == pytest.approx(fresh["click"].mean(), rel=0.3)
    assert site.state()["item/shows"].sum() == 18 * 3000
    assert f"ps-trainer accept {site.output.url}" in console
    assert [bool(each) for each in site.passes("unhealthy")] == [7 <= at < 7 + length for at in range(18)]


def test_status_does_not_average_a_broken_pass_away(site):
    site.write_days(
        2, 1000, edits={5: lambda columns: columns.update(click=[1 - each for each in columns["click"]])}
    )
    site.train()
    lines = {line[:9]: line.split() for line in site.command("status", "output").splitlines()}
    assert float(lines["worst auc"][-1]) == pytest.approx(site.passes("auc")[5], abs=1e-4)
    assert site.passes("auc")[5] < 0.25 and lines["unhealthy"][-2:] == ["0", "1"]


def test_a_snowstorm_is_served_at_once(site):
    days(site, 7)
    days(site, 10, first=7, bias=0.5)
    site.train()
    assert all(site.passes("published"))
    assert site.passes("actual_rate")[7] > 2.5 * site.passes("actual_rate")[6]


def test_accept_publishes_without_a_job_and_the_change_stays_accepted(site):
    days(site, 5)
    days(site, 8, first=5, bias=-5.5)
    site.train()
    assert "ps-trainer accept" in site.command("status", "output")
    assert Predictor(site.output.url).dump == name(5)
    assert 'label "click": its rate is' in site.command("accept", "output")
    assert Predictor(site.output.url).dump == name(8)
    assert served(site, draw(99, bias=-5.5))[1] < 0.08  # it has gone most of the way from 0.2 to 0.016
    assert "held back" not in site.command("status", "output")
    assert "no hold" in site.command("accept", "output", expect=2)
    days(site, 11, {10: np.ones_like}, first=8, bias=-5.5)
    site.train()
    assert site.passes("published")[8:] == [True, True, False]


def test_a_rollback_takes_back_an_accept(site):
    days(site, 7, dict.fromkeys((5, 6), np.ones_like))
    site.train()
    site.command("accept", "output")
    site.command("rollback", "output", "--to", name(5))
    site.train()
    assert Predictor(site.output.url).dump == name(5)


def test_accept_reaches_a_running_job(site):
    from ps_trainer.store.acceptance import accept

    days(site, 5)
    days(site, 8, first=5, bias=-5.5)
    answers = []
    site.train(
        Meanwhile("passes.loop:PassLoop._wait_for_data", 8, lambda: answers.append(accept(site.output)))
    )
    assert answers[0][1] == "asked"
    assert list(dict.fromkeys(str(each.dump.pass_) for each in site.records)) == list(
        map(name, [1, 2, 3, 4, 5, 7, 8])
    )


def test_a_hold_survives_a_restart_within_a_pass(site):
    days(site, 8, dict.fromkeys((5, 6, 7), np.ones_like))
    site.train_until(faults.RECORD, 6)
    site.train_until(faults.APPLY, 2)
    assert site.records[-1].provisional
    site.train()
    assert site.passes("published") == [True] * 5 + [False] * 3
    assert site.passes("predicted_rate")[-1] < 0.3  # the served model's, which has learned no such day


def test_a_second_label_that_turns_constant_is_held(site):
    days(site, 0)
    site.settings |= {
        "data.label": ["click", "buy"],
        "model.name": "shared_bottom",
        "passes.days": "20240101+6",
    }
    for day in range(6):
        write(site, day, (columns := draw(day)) | {"buy": (columns["item"] % 5 == 0) * int(day != 5)})
    site.train()
    assert site.passes("published") == [True] * 5 + [False]
    assert 'label "buy"' in site.passes("held")[-1]


def test_a_bad_hour_in_a_later_phase_is_blamed_and_no_clean_hour_is(site):
    days(site, 8)
    site.settings["train.phases"] = [{"name": "main"}, {"name": "more", "path": "more/%Y%m%d"}]
    site.settings["guard.action"] = "rollback"
    for day in range(8):
        columns = draw(50 + day)
        write(site, day, columns | {"click": abs(columns["click"] - (day == 5))}, "more")
    site.train()
    assert [at for at, why in enumerate(site.passes("skipped")) if why] == [5]
    assert 'of phase "more"' in site.passes("skipped")[5]


def short_lived(day, rows):
    draws = np.random.default_rng(day)
    item = draws.integers(0, 20, rows)
    click = draws.logistic(size=rows) < 2 * draws.normal(size=20)[item]
    return {"user": draws.integers(0, 100, rows), "item": item + 20 * day, "click": 1 * click}


@pytest.mark.parametrize("dump_every", [1, 4])
def test_the_reported_auc_is_what_the_served_dump_achieved(site, dump_every):
    days(site, 0)
    site.settings |= {
        "passes.days": "20240101+2",
        "passes.dump_every": dump_every,
        "data.path": "data/%Y%m%d/%H",
    }
    site.settings |= {"passes.minutes": 360, "data.partition_minutes": 360}
    for index in range(8):
        site.write_pass(index)
        rows = short_lived(index, 6000)
        (site.partition(index) / "part.csv").write_text(to_csv(rows))
    site.train()
    auc, rate = served(site, rows, "20240102/3" if dump_every == 1 else "20240101/4")
    assert auc == pytest.approx(0.5, abs=0.03)
    assert (site.passes("auc")[-1], site.passes("predicted_rate")[-1]) == pytest.approx((auc, rate), abs=1e-3)


def test_a_large_pass_is_judged_by_a_sample_from_all_over_it(site, monkeypatch):
    monkeypatch.setattr("ps_trainer.data.splits._SAMPLE_BYTES", 50_000)
    days(site, 2)
    site.settings["passes.days"], rows = "20240101+3", draw(2, 50_000)
    write(site, 2, {key: each[np.argsort(rows["click"], kind="stable")] for key, each in rows.items()})
    site.train()
    last, (auc, rate) = site.status()["passes"][-1], served(site, rows, name(2))
    assert (last["rows"], last["day_metrics"]["rows"], last["published"]) == (50_000, 50_000, True)
    assert last["actual_rate"] == pytest.approx(rows["click"].mean())
    assert 0 < abs(last["auc"] - auc) < 0.02 and last["predicted_rate"] == pytest.approx(rate, abs=0.01)


OWN_BIAS = """
import torch
class Model(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.out = torch.nn.Linear(schema.width, 1)
    def forward(self, batch):
        return self.out(batch.embeddings) + batch.fields[:, :, 0].sum(1, keepdim=True) - 4
"""


@pytest.mark.parametrize("model", ["wide_deep", "model.py:Model"])
def test_a_new_model_serves_the_rate_of_its_few_rows(site, model):
    (site.folder / "model.py").write_text(OWN_BIAS)
    site.settings["model.name"] = model
    days(site, 1, bias=-5.2)
    site.train()
    assert site.passes("actual_rate")[0] == pytest.approx(0.02, abs=0.006)
    assert served(site, draw(9))[1] == pytest.approx(site.passes("actual_rate")[0], rel=0.25)


def test_empty_and_nearly_empty_passes_do_not_move_the_served_scores(site):
    days(site, 8)
    site.settings["passes.days"], rows = "20240101+24", draw(9)
    for day in range(8, 24):
        write(site, day, draw(day, int(day >= 16)))
    site.train()
    before, empty, quiet = (Predictor(site.output.url, at=name(at)).predict(rows) for at in (8, 16, 24))
    assert np.array_equal(before, empty)
    assert abs(quiet - before).mean() < 0.02


def with_history(day):
    columns = draw(day, bias=-3.3)
    seen = np.random.default_rng(day).integers(0, 100, (len(columns["item"]), 20))
    return columns | {"history": ["|".join(map(str, each)) for each in seen]}


@pytest.mark.parametrize("model", ["wide_deep", "model.py:Model"])
def test_a_history_that_shares_the_items_table_leaves_the_scores_where_they_were(site, model):
    (site.folder / "model.py").write_text(OWN_BIAS)
    site.settings["model.name"] = model
    days(site, 0)
    for day in range(12):
        write(site, day, with_history(day) if day != 6 else dict.fromkeys(with_history(0), ()))
    site.settings["passes.days"], rows = "20240101+6", with_history(99)
    site.train()
    before, (auc, _) = Predictor(site.output.url).predict(rows), served(site, rows)
    site.settings["data.sparse"].append({"name": "history", "separator": "|", "table": "item"})
    site.settings["passes.days"] = "20240101+12"
    assert 'feature "history" is new' in site.command("check", site.write_config())
    site.train()
    assert all(site.passes("published"))
    np.testing.assert_allclose(Predictor(site.output.url, at=name(7)).predict(rows), before, atol=1e-6)
    for number in range(8, 13):
        found = served(site, rows, name(number))
        assert found[0] > auc - 0.01 and found[1] == pytest.approx(rows["click"].mean(), rel=0.25)


def test_a_redefined_feature_loses_its_keys_and_is_served_once_it_has_caught_up(site):
    days(site, 0)
    for day in range(16):
        write(site, day, (columns := draw(day)) | {"sku": 99 - columns["item"]})
    site.settings["passes.days"], rows = "20240101+6", draw(99)
    site.train()
    auc, _ = served(site, rows)
    site.settings |= {"passes.days": "20240101+16", "train.batch_size": 256}
    site.settings["data.sparse"] = ["user", {"name": "item", "column": "sku"}]
    said = " ".join(site.command("check", site.write_config()).split())
    assert "column was item and is now sku" in said and "train.batch_size was 512 and is now 256" in said
    site.train()
    published = site.passes("published")
    assert site.state()["item/shows"].sum() == 10 * 3000 and not published[6] and published[-1]
    first = published.index(True, 6) + 1
    assert served(site, rows | {"sku": 99 - rows["item"]}, name(first))[0] > auc - 0.01


def test_a_warm_start_onto_another_label_forgets_the_old_labels_stats(sites):
    old, new = sites(), sites()
    days(old, 4)
    old.train()
    days(new, 0)
    write(new, 4, (columns := draw(4)) | {"skip": 1 - columns["click"]})
    new.settings |= {"warm_start": old.output.url, "data.label": "skip", "passes.days": "20240105+1"}
    assert 'were about the label "click"' in new.train()
    state, skips = new.state(), 3000 - columns["click"].sum()
    assert state["item/stats"][:, 6:8].sum(0).tolist() == [3000, skips]
    assert state["item/clicks"].sum() == skips
    assert served(new, columns)[1] == pytest.approx(skips / 3000, abs=0.1)


def test_a_holdout_file_that_is_replaced_between_runs_starts_the_search_anew(site):
    def hold_out(**options):
        write(site, 0, draw(50, **options), folder := f"held{len(options)}")
        (site.folder / folder / "20240101/part.csv").replace(site.folder / "held.csv")

    days(site, 4)
    site.settings |= {"holdout": {"path": "held.csv", "keep_best": True}, "passes.days": "20240101+3"}
    hold_out()
    site.train()
    site.settings["passes.days"] = "20240101+4"
    hold_out(bias=0)
    site.train()
    losses = [each["logloss"] for each in site.passes("holdout")]
    assert losses[3] > losses[2] and site.records[-1].best.pass_.day == "20240104"
