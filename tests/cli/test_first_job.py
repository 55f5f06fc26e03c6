"""From a file to scores, as a new user goes: init, check, train, predict."""

import csv

import numpy as np
import pandas as pd
import pytest

from ps_trainer import Predictor
from tests.jobs.in_process import run_command
from tests.serving.publishing import Publisher

TEXTS = ["=1+2", "@SUM(A1)", "+a", "-2+3", "\t=x", " =x", "-1.5", "+7", " padded ", "007", 'a "b", c']
IN_CSV = ["'" + text for text in TEXTS[:6]] + TEXTS[6:]


@pytest.fixture
def command(tmp_path):
    def run(*arguments):
        status, printed = run_command(arguments, tmp_path)
        assert status == 0, printed
        return printed

    return run


def clicks(rows=400):
    draws = np.random.default_rng(0)
    members = draws.random(rows) < 0.4
    histories = [draws.integers(1, 13, size).tolist() for size in draws.integers(0, 4, rows)]
    labels = (draws.random(rows) < np.where(members, 0.8, 0.1)).astype(int)
    prices = np.where(draws.random(rows) < 0.1, np.nan, draws.random(rows))
    return pd.DataFrame({"click": labels, "member": members, "history": histories, "price": prices})


def test_a_csv_from_pandas_is_served_as_it_was_trained(tmp_path, command):
    (frame := clicks()).to_csv(tmp_path / "clicks.csv", index=False, na_rep="NaN")
    (tmp_path / "job.yaml").write_text(command("init", "clicks.csv"))
    assert "All is in order" in command("check", "job.yaml")
    command("train", "job.yaml", "train.batch_size=16", "train.strategy=sync")
    command("predict", "runs/clicks", "clicks.csv", "--out", "scores.parquet")
    scores, predictor = (
        pd.read_parquet(tmp_path / "scores.parquet").score,
        Predictor(tmp_path / "runs/clicks"),
    )
    for request in frame, frame.to_dict("records"), frame.map(str):
        np.testing.assert_allclose(predictor.predict(request), scores, atol=1e-6)
    assert scores[frame.member].mean() > 0.6 and scores[~frame.member].mean() < 0.25


def test_kept_text_is_exact_in_parquet_and_no_formula_in_csv(tmp_path, run):
    Publisher(tmp_path / "out").run_pass()
    pd.DataFrame({"user": 1, "item": 1, "price": 1, "row": TEXTS}).to_csv("new.csv", index=False)
    run("predict out new.csv --out scores.parquet")
    assert pd.read_parquet("scores.parquet").row.tolist() == TEXTS
    run("predict out new.csv --out scores.csv")
    with open("scores.csv", newline="") as file:
        assert [row["row"] for row in csv.DictReader(file)] == IN_CSV


def test_check_warns_of_what_would_spoil_the_model(tmp_path, command):
    frame = clicks(3000).assign(dwell=lambda frame: frame.click * frame.index, request=np.arange(3000) // 4)
    frame["cost"] = np.where(frame.index % 10 == 9, "free", "1.5")
    frame.loc[:99, "cost"] = "1.5"
    for hour, part in frame.groupby(frame.index // 125):  # too few rows in any one pass
        (folder := tmp_path / f"data/20240101/{hour:02}").mkdir(parents=True)
        part.to_csv(folder / "part.csv", index=False)
    (tmp_path / "job.yaml").write_text(command("init", "data"))
    features = "data.dense=[price,dwell,cost]", "data.sparse=[member,request]", "data.group=null"
    printed = command("check", "job.yaml", *features)
    warnings = [line.split(None, 1)[1] for line in printed.splitlines() if line.startswith("Warning")]
    starts = (
        "290 of 3,000 rows",
        'feature "dwell" gives',
        'no id of feature "request"',
    )
    assert len(warnings) == 3 and all(map(str.startswith, warnings, starts)), warnings
    assert "All is in order" not in printed


def test_check_warns_when_most_of_a_few_rows_are_bad(tmp_path, command):
    (tmp_path / "log.csv").write_text("click,cost\n" + "1,1.5\n" * 3 + "0,free\n" * 7)
    (tmp_path / "job.yaml").write_text(command("init", "log.csv"))
    assert "most rows are bad: 7 of 10" in command("check", "job.yaml", "data.dense=cost", "data.sparse=[]")
