"""A column is added to a model that callers already use."""

import shutil
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import log_loss

from ps_trainer import Predictor, UserError
from ps_trainer.serving.stand_ins import representatives
from ps_trainer.store.rollback import publish
from ps_trainer.store.snapshot import ADDED, read_arrays, read_chain, read_manifest
from tests.jobs.harness import Site, draw
from tests.serving.http.running import RunningServer
from tests.waiting import wait_until

COUNTRY = {"name": "country", "type": "number"}


def add_columns(columns):
    """A fifth of the rows are from country 7 and click far more. They come last in their file."""
    rows = len(columns["row"])
    rng, is_keen = np.random.default_rng(columns["row"][0]), np.arange(rows) >= 0.8 * rows
    age = rng.normal(50, 10, rows).round()
    logit = 3 * is_keen + 1.5 * np.sin(np.array(columns["item"]) * 3.0) + (age - 50) / 15 - 2
    columns["click"] = (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(int).tolist()
    columns["country"], columns["age"] = np.where(is_keen, 7, 3).tolist(), age.tolist()


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """A day without the columns, and two with them, of which the last pass is empty."""
    site = Site(tmp_path_factory.mktemp("added"), traces=False)
    site.settings |= {"train.strategy": "sync", "train.batch_size": 128, "retention.checkpoints": 20}
    site.settings["retention.dumps"] = 20
    site.write_pass(11)
    site.write_days(3, 2000, edits=dict.fromkeys(range(12), add_columns))
    site.settings["passes.days"] = "20240101+1"
    site.train()
    site.settings["data.sparse"] += [COUNTRY, {"name": "pair", "cross": ["item", "country"]}]
    site.settings["passes.days"] = "20240101+2"
    site.train()
    site.settings |= {"data.dense": ["age", "price"], "passes.days": "20240101+3"}
    site.train()
    return site


def stored(site, ref):
    manifest = read_manifest(site.output, ref)
    samples = [read_arrays(site.output, manifest, info) for info in manifest.files if info.role == ADDED]
    return manifest.spec.data.added, samples


def test_snapshots_name_the_added_columns_and_hold_a_fair_sample_of_them(grown):
    dumps = {str(record.dump.pass_): record.dump for record in grown.records}
    assert stored(grown, dumps["20240101/4"]) == ((), [])
    assert stored(grown, dumps["20240102/1"])[0] == ("country",)
    added, (sample,) = stored(grown, dumps["20240103/4"])
    assert added == ("age", "country") and sample["dense"].shape == (512, 1)
    assert np.mean(sample["ids"][::2] == 7) == pytest.approx(0.2, abs=0.05)
    assert sample["dense"].mean() == pytest.approx(50, abs=2)
    grown.command("verify", "output")


def test_a_dump_that_a_rollback_makes_has_the_sample_too(grown):
    last = grown.records[-1]
    added, (sample,) = stored(grown, publish(grown.output, read_chain(grown.output, last.checkpoint)))
    assert added == ("age", "country") and (sample["ids"] == stored(grown, last.dump)[1][0]["ids"]).all()


@pytest.fixture(scope="module")
def frame():
    add_columns(columns := draw(np.random.default_rng(1), 4000))
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def predictor(grown):
    return Predictor(grown.folder / "output")


@pytest.mark.parametrize("lacking", [["country"], ["country", "age"]])
def test_rows_without_added_columns_get_their_mean_score_over_the_real_values(
    grown, predictor, frame, lacking
):
    whole, without = predictor.predict(frame), predictor.predict(frame.drop(columns=lacking))
    before = Predictor(grown.folder / "output", at="20240101/4").predict(frame)
    losses = [log_loss(frame["click"], each) for each in (whole, without, before)]
    assert losses[0] + 0.05 < losses[1] < losses[2] + 0.01  # the model leans on them, and can do without
    assert without.mean() == pytest.approx(whole.mean(), rel=0.1)

    rows, values = frame[:50], frame[lacking][::20]
    crossed = rows.drop(columns=lacking).merge(values, how="cross")
    mean = predictor.predict(crossed).reshape(len(rows), -1).mean(axis=1)
    as_missing = predictor.predict(rows.assign(**dict.fromkeys(lacking)))
    assert np.abs(without[:50] - mean).mean() < min(0.03, np.abs(as_missing - mean).mean())


def test_every_form_of_input_gets_the_same_stand_ins_and_one_warning(grown, frame, tmp_path, caplog):
    predictor, whole = Predictor(grown.folder / "output"), frame[:5].assign(user=3)
    old = whole.drop(columns="country")
    expected, rows = predictor.predict(old), old.drop(columns="user")
    for found in (
        predictor.predict(old.to_dict("records")),
        predictor.predict(rows, {"user": 3}),
        predictor.predict(rows.to_dict("records"), {"User": 3, "country_code": 1}),
    ):
        assert_allclose(found, expected, atol=1e-6)
    assert caplog.text.count('the input: there is no "country"') == 1

    old.to_csv(tmp_path / "a.csv", index=False)
    whole.to_parquet(tmp_path / "b.parquet")
    old.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    old.to_parquet(tmp_path / "d.parquet")
    assert_allclose(
        predictor.predict(tmp_path), [*expected, *predictor.predict(whole), *expected, *expected], atol=1e-6
    )
    assert 'a.csv: there is no "country"' in caplog.text


def test_a_misspelt_or_original_column_is_still_refused(predictor, frame, tmp_path):
    def forms(rows):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        return rows, rows.to_dict("records"), tmp_path / "rows.csv"

    for rows in forms(frame[:3].rename(columns={"country": "contry"})):
        with pytest.raises(UserError, match='no column "country"; did you mean "contry"'):
            predictor.predict(rows)
    for rows in forms(frame[:3].drop(columns=["user", "age"])):
        with pytest.raises(UserError, match='there is no column "user"'):
            predictor.predict(rows)
    for rows in forms(frame[:3].rename(columns={"country": "Country"})):
        assert_allclose(predictor.predict(rows), predictor.predict(frame[:3]), atol=1e-6)


def test_a_rare_extreme_value_keeps_its_share_among_the_stand_ins():
    scores = np.append(np.random.default_rng(0).uniform(0.01, 0.02, 500), [0.9] * 10)
    chosen, weights = representatives(scores)
    assert len(chosen) <= 8 and weights @ scores[chosen] == pytest.approx(scores.mean(), rel=0.01)
    assert len(representatives(np.zeros(9))[0]) == 1


def test_a_server_scores_old_callers_through_the_change_and_names_them(grown, frame, tmp_path):
    def tensor(name):
        return {"name": name, "datatype": "BYTES", "shape": [3], "data": list(map(str, old[name]))}

    output, old = (
        shutil.copytree(grown.folder / "output", tmp_path / "output"),
        frame[:3].drop(columns="country"),
    )
    records, agent = (
        (output / "donefile.txt").read_bytes().splitlines(keepends=True),
        {"User-Agent": 'ads/1 "é"'},
    )
    (output / "donefile.txt").write_bytes(b"".join(records[:4]))
    with closing(RunningServer(output, tmp_path / "log", headers=agent)) as server:
        server.wait_for_log("serving the dump of 20240101/4")

        def served_dump():
            status, plain = server.call("/predict", {"rows": old.to_dict("records")})
            other, inferred = server.call("/v2/models/model/infer", {"inputs": list(map(tensor, old))})
            assert (status, other) == (200, 200)
            replies.add((plain["dump"], *plain["scores"]))
            replies.add((inferred["parameters"]["dump"], *inferred["outputs"][0]["data"]))
            return plain["dump"]

        replies = set()
        assert served_dump() == "20240101/4" and not any("lacking" in name for name in server.metrics())
        with (output / "donefile.txt").open("ab") as donefile:
            donefile.write(b"".join(records[4:]))
        wait_until(lambda: served_dump() == "20240103/4")
        server.wait_for_log("serving the dump of 20240103/4")  # by now in both processes
        served_dump()
        assert server.metrics()['lacking_requests_total 127.0.0.1 ads/1 "\\udce9" country'] >= 2
        server.wait_for_log('the requests of 127.0.0.1 .ads/1 .*: there is no "country"')
        inputs = server.call("/v2/models/model/config")[1]["input"]
        assert {each["name"] for each in inputs if each["optional"]} == {"age", "country"}
    for dump, *scores in replies:
        assert_allclose(scores, Predictor(output, at=dump).predict(old), atol=1e-6)
