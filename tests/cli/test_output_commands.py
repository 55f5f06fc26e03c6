"""predict, evaluate, export, verify, pin and rollback, as a user types them."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyarrow import parquet
from sklearn.metrics import log_loss, roc_auc_score

from ps_trainer import Predictor
from ps_trainer.errors import DamageError
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.requests import pending
from tests.serving.publishing import IDS, REQUEST, Publisher, job_config
from tests.table.driving import contents, make_keys, push
from tests.waiting import wait_until

LABELS = np.arange(IDS) % 3 // 2


@pytest.fixture
def job(tmp_path):
    job = Publisher(tmp_path / "out", job_config({"shuffle": True, "negative_rate": 0.5, "split_mb": 0.001}))
    job.run_pass()
    return job


def frame(**more):
    return pd.DataFrame(REQUEST | {"row": [f"r{number}" for number in range(IDS)]} | more)


def with_bad_prices(count):
    return frame(click=LABELS, price=[1.0, *["cheap"] * count, *REQUEST["price"][count + 1 :]])


@pytest.mark.parametrize(("out", "read"), [("s.csv", pd.read_csv), ("new/s.parquet", pd.read_parquet)])
def test_predict_scores_every_row_in_the_order_given(job, run, out, read):
    pd.concat([frame()] * 20).to_csv("z.csv", index=False)
    frame(click=LABELS).to_parquet("a.parquet")
    assert "1,260 rows" in run(f"predict out z.csv a.parquet --out {out}").out
    assert list(read(out).columns) == ["score", "row"]
    assert read(out)["row"].tolist() == frame()["row"].tolist() * 21
    assert_allclose(read(out)["score"], np.tile(job.scores(), 21), atol=1e-6)


def test_predict_never_alters_a_kept_value_to_fit_the_first_file(job, run):
    frame(row=7).to_parquet("a.parquet")
    frame(row="8").to_csv("b.csv", index=False)
    frame(row="007").to_csv("c.csv", index=False)
    run("predict out a.parquet b.csv --out s.parquet")
    assert pd.read_parquet("s.parquet")["row"].tolist() == [7] * IDS + [8] * IDS
    assert "one at a time" in run("predict out a.parquet c.csv --out s.parquet", status=2).err


def test_predict_on_no_rows_writes_only_the_columns(job, run):
    frame()[:0].to_csv("rows.csv", index=False)
    run("predict out rows.csv --out s.csv")
    assert pd.read_csv("s.csv").to_dict("list") == {"score": [], "row": []}


def test_a_bad_row_fails_predict_unless_leaving_it_out_was_asked_for(job, run, tmp_path):
    with_bad_prices(1).to_csv("rows.csv", index=False)
    error = run("predict out rows.csv --out s.csv", status=2).err
    assert 'rows.csv line 3: column "price" holds "cheap"' in error
    assert {path.name for path in tmp_path.iterdir()} == {"out", "rows.csv"}
    assert "left out 1 bad row" in run("predict out rows.csv --out s.csv --skip-bad-rows").err
    assert pd.read_csv("s.csv")["row"].tolist()[:2] == ["r0", "r2"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("predict out rows.csv --out s.txt", "must end in .parquet or .csv"),
        ("predict out rows.csv --out ./rows.csv", "is one of the files to score"),
        ("predict out typo.csv --out s.csv", "typo.csv does not exist"),
        ("predict typo rows.csv --out s.csv", "holds no published model"),
        ("evaluate out rows.csv", "click"),
        ("export out --feature usr --out s.csv", 'did you mean "user"?'),
        ("export typo --feature user --out s.csv", "holds no checkpoint"),
        ("pin typo 20240101/1", "holds no dump"),
        ("pin out", "either the dump to pin"),
        ("pin out 20240101/1 --release", "either the dump to pin"),
        ("pin out 20240101/2", "no dump of 20240101/2; choose one of 20240101/1"),
        ("rollback typo --to 20240101/1", "holds no checkpoint"),
        ("rollback out --to 20240101", "write DAY/PASS"),
        ("rollback out --to 20240101/2", "no checkpoint of 20240101/2; choose one of 20240101/1"),
        ("rollback out --to 20240101/1 --skip 20240101/1", "has trained on that pass"),
        ("rollback out --to 20240101/1 --skip 20240101/5", "count from 1 to 4"),
        ("rollback out --to 20240101/1 20240101/2", "follow --skip"),
    ],
)
def test_a_mistake_gets_its_cause_and_changes_nothing(job, run, tmp_path, line, cause):
    frame().to_csv("rows.csv", index=False)
    assert cause in run(line, status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"out", "rows.csv"}
    assert Donefile(job.output).last.sequence == 1


def test_evaluate_agrees_with_scikit_learn(job, run):
    frame(click=LABELS).drop(columns="row").to_csv("rows.csv", index=False)
    scores = job.scores()
    job.run_pass()
    metrics = json.loads(run("evaluate out rows.csv --json --at 20240101/1").out)
    assert (metrics["rows"], metrics["bad_rows"]) == (IDS, 0)
    assert metrics["dump"] == {"day": "20240101", "pass": 1}
    assert metrics["auc"] == pytest.approx(roc_auc_score(LABELS, scores), abs=0.01)
    assert metrics["logloss"] == pytest.approx(log_loss(LABELS, scores), abs=1e-5)
    assert f"{log_loss(LABELS, job.scores()):.4f}" in run("evaluate out rows.csv").out


def test_evaluate_counts_a_few_bad_rows_and_fails_on_many(job, run):
    with_bad_prices(10).to_csv("few.csv", index=False)
    with_bad_prices(11).to_csv("many.csv", index=False)
    metrics = json.loads(run("evaluate out few.csv --json").out)
    assert (metrics["rows"], metrics["bad_rows"]) == (IDS - 10, 10)
    assert "11 of 60 rows cannot be read" in run("evaluate out many.csv", status=2).err


def test_export_is_exact_and_sorted_in_both_formats(job, run):
    push(job.servers, make_keys([2**64 - 1, 2**63, 2**53 + 1, 0], 1), shows=3, clicks=2)
    job.run_pass()
    expected = [
        {"id": id_, "shows": shows, "clicks": clicks, "embedding": values[:4]}
        for (name, id_), (shows, clicks, _, values) in sorted(contents(*job.servers).items())
        if name == "item"
    ]
    run("export out --feature item --out item.parquet")
    run("export out --feature item --out item.csv")
    assert parquet.read_table("item.parquet").to_pylist() == expected
    as_csv = pd.read_csv("item.csv", dtype={"id": np.uint64})
    as_csv["embedding"] = [np.array(text.split(), np.float32).tolist() for text in as_csv["embedding"]]
    assert as_csv.to_dict("records") == expected


def test_verify_exits_with_0_or_1_or_2(job, run, tmp_path):
    assert "is intact" in run("verify out").out
    paths = sorted(tmp_path.glob("out/*/*/dense.safetensors"))
    for path in paths:
        path.write_bytes(b"")
    named = [line.split()[0] for line in run("verify out", status=1).err.splitlines()[1:-1]]
    assert named == list(map(str, paths)) and len(paths) == 2
    assert "has no donefile.txt" in run("verify typo", status=2).err


def test_rollback_appends_one_record_and_serving_follows(job, run, tmp_path):
    job.run_pass()
    second, target = job.scores(), Donefile(job.output).last.checkpoint
    job.run_pass()
    with job.lease() as held:
        donefile = Donefile(job.output)
        newest = donefile.last.checkpoint
        donefile.append(replace(donefile.last, best=newest, provisional=newest, lr_factor=0.5), held)
    predictor, before = Predictor("out"), (tmp_path / "out/donefile.txt").read_text()

    run("rollback out --to 20240101/2 --skip 20240101/3 20240102/1")

    record, end = Donefile(job.output).last, target.pass_.end
    assert (tmp_path / "out/donefile.txt").read_text().removeprefix(before).count("\n") == 1
    assert (record.kind, record.checkpoint, record.through) == ("rollback", target, target.pass_)
    assert (record.best, record.provisional, record.dump.parent, record.lr_factor) == (None, None, None, 0.5)
    assert record.base_key > donefile.last.base_key
    assert [skip[:2] for skip in record.skips] == [(end, end + 360), (end + 720, end + 1080)]
    assert [summary["start"] for summary in History(job.output).read()] == [end - 720, end - 360]
    assert predictor.refresh()
    assert predictor.dump == "20240101/2"
    assert_allclose(predictor.predict(REQUEST), second, atol=1e-6)
    assert "no checkpoint of 20240101/3" in run("rollback out --to 20240101/3", status=2).err


def test_rollback_refuses_a_checkpoint_that_retention_removed(job, run):
    for _ in range(3):
        job.run_pass(base=True, retain=True)
    error = run("rollback out --to 20240101/1", status=2).err
    assert "choose one of 20240101/4, 20240101/3, 20240101/2\n" in error


def test_rollback_never_publishes_weights_that_are_not_finite(job, run):
    push(job.servers, make_keys([1]), lr=np.nan)
    job.run_pass()
    assert "not finite" in run("rollback out --to 20240101/2", status=2).err


def test_rollback_waits_for_the_holder_of_the_lease_and_takes_over_when_that_ends(job, run):
    with ThreadPoolExecutor(1) as thread, job.lease():
        printed = thread.submit(run, "rollback out --to 20240101/1")
        wait_until(lambda: pending(job.output))
        assert Donefile(job.output).last.sequence == 1
    assert "Rolled back to 20240101/1" in printed.result().out
    assert Donefile(job.output).last.kind == "rollback"
    assert not [name for name in job.output.list() if name.endswith((".request", ".answer"))]


def test_a_pin_holds_predictors_on_a_dump_and_keeps_it_until_it_is_released(job, run):
    job.run_pass()
    second, predictor = job.scores(), Predictor("out")
    job.run_pass()
    assert "20240101/2, whose latest data is that of 06:00 to 12:00" in run("pin out 20240101/2").out
    for _ in range(5):
        job.run_pass(base=True, retain=True)
    assert not predictor.refresh() and Predictor("out", at="20240102/4").dump == "20240102/4"
    assert_allclose(Predictor("out").predict(REQUEST), second, atol=1e-6)
    assert "intact" in run("verify out").out
    assert "stays pinned to 20240101/2" in run("rollback out --to 20240102/4").out

    assert "Released" in (printed := run("pin out --release").out) and "18:00 to 24:00" in printed
    assert predictor.refresh() and predictor.dump == "20240102/4"
    assert "Nothing was pinned" in run("pin out --release").out
    job.run_pass(base=True, retain=True)
    assert "retains no dump of 20240101/2" in run("pin out 20240101/2", status=2).err


def test_a_dump_that_lacks_a_file_is_not_pinned_and_a_broken_pin_says_how_to_go_on(job, run):
    job.output.remove(f"{job.run_pass()}/dense.safetensors")
    run("pin out 20240101/1")
    assert "dense.safetensors is missing" in run("pin out 20240101/2", status=1).err
    predictor = Predictor("out")
    job.output.write("pin.txt", b"20240101/2")
    with pytest.raises(DamageError, match=r"names no dump.*--release"):
        predictor.refresh()
    assert predictor.dump == "20240101/1"
