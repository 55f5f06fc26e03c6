"""The predictor, on dumps that a stand-in for the trainer publishes."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ps_trainer import DamageError, Predictor, UserError
from ps_trainer.serving import dumps
from ps_trainer.serving.layers import Layer
from ps_trainer.store.output import Output
from tests.serving.publishing import IDS, REQUEST, Publisher, job_config
from tests.table.driving import contents


@pytest.fixture
def job(tmp_path):
    job = Publisher(tmp_path)
    job.run_pass()
    return job


def assert_serves(predictor, scores):
    assert_allclose(predictor.predict(REQUEST), scores, atol=1e-6)


@pytest.mark.parametrize("remote", [False, True])
def test_a_follower_a_newcomer_and_the_trainer_agree_through_bases_deltas_and_evictions(tmp_path, remote):
    url = f"memory://{tmp_path}" if remote else tmp_path
    job, evicted = Publisher(url, job_config(expire_days=1)), 0
    job.run_pass()
    follower = Predictor(url)
    for number in range(14):
        before = contents(*job.servers).keys()
        job.run_pass(base=number == 8, retain=True)
        evicted += len(before - contents(*job.servers).keys())
        if number % 3 != 0:
            assert follower.refresh()
            assert not follower.refresh()
            assert_serves(follower, job.scores())
            assert_serves(Predictor(url), job.scores())
    assert evicted > 20
    assert follower.dump == "20240104/3"


def test_dicts_arrow_pandas_and_files_score_alike(job, tmp_path):
    predictor, frame = Predictor(tmp_path), pd.DataFrame(REQUEST)
    frame[:25].to_csv(tmp_path / "z.csv", index=False)
    frame[25:].to_parquet(tmp_path / "a.parquet")
    as_text = REQUEST | {"user": list(map(str, REQUEST["user"]))}
    for rows in (
        REQUEST,
        as_text,
        pa.table(REQUEST),
        frame,
        [tmp_path / "z.csv", str(tmp_path / "a.parquet")],
    ):
        scores = predictor.predict(rows)
        assert (scores.shape, scores.dtype) == ((IDS,), np.float32)
        assert_allclose(scores, job.scores(), atol=1e-6)
    assert predictor.predict({name: [] for name in REQUEST}).shape == (0,)


def test_a_file_whose_column_was_rewritten_in_another_form_is_not_scored_silently(job, tmp_path, caplog):
    predictor, frame = Predictor(tmp_path), pd.DataFrame(REQUEST)
    frame.to_csv(tmp_path / "clean.csv", index=False)
    frame.assign(user="31/01/2024").to_csv(tmp_path / "saved.csv", index=False)
    predictor.predict(tmp_path / "clean.csv")
    assert caplog.messages == []
    predictor.predict(tmp_path / "saved.csv")
    [message] = caplog.messages
    assert message.startswith(f'feature "user": the model knows none of its values in the first {IDS} rows')


def test_several_labels_give_a_column_each(tmp_path):
    job = Publisher(tmp_path, job_config({"label": ["click", "buy"]}, {"model": {"name": "shared_bottom"}}))
    job.run_pass()
    assert job.scores().shape == (IDS, 2)
    assert_serves(Predictor(tmp_path), job.scores())


def test_a_model_without_sparse_features_is_served(tmp_path):
    job = Publisher(tmp_path, job_config({"sparse": []}))
    job.run_pass()
    predictor, prices = Predictor(tmp_path), np.array([[0.5], [2]], np.float32)
    job.run_pass()
    assert predictor.refresh()
    no_columns = np.zeros((2, 0), np.float32)
    expected = job.network.score(prices, no_columns, no_columns.astype(np.int32), no_columns)
    assert_allclose(predictor.predict({"price": [0.5, 2]}), expected[:, 0], atol=1e-6)


def test_float16_rows_score_almost_the_same(tmp_path):
    job = Publisher(tmp_path, job_config(top={"dump": {"dtype": "float16"}}))
    job.run_pass()
    assert 0 < np.abs(Predictor(tmp_path).predict(REQUEST) - job.scores()).max() < 1e-3


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ({"user": [1], "item": [2]}, "price"),
        ({"user": [1], "item": [2], "price": ["cheap"]}, "cheap"),
        ("no-such-file.csv", "no-such-file.csv does not exist"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(job, tmp_path, rows, named):
    with pytest.raises(UserError, match=named):
        Predictor(tmp_path).predict(rows)


def test_a_folder_without_a_dump_is_refused_and_not_created(tmp_path):
    with pytest.raises(UserError, match="holds no published model"):
        Predictor(tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_a_refresh_reads_only_the_new_delta(job, tmp_path, monkeypatch):
    job.run_pass()
    predictor, delta, read, names = Predictor(tmp_path), job.run_pass(), Output.read, []
    monkeypatch.setattr(
        Output, "read", lambda self, name, *more: names.append(name) or read(self, name, *more)
    )
    assert predictor.refresh()
    assert {name.rpartition("/")[0] for name in names} == {"", delta}


def remove(first, second):
    shutil.rmtree(first)


def swap(first, second):
    aside = first.rename(first.with_name("aside"))
    second.rename(first)
    aside.rename(second)


def flip_a_bit(first, second):
    path = max(second.glob("keys-*"))
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("damage", [remove, swap, flip_a_bit])
def test_a_broken_delta_is_refused_whole_until_the_next_base(job, tmp_path, damage):
    predictor, served = Predictor(tmp_path), job.scores()
    damage(tmp_path / job.run_pass(), tmp_path / job.run_pass())
    with pytest.raises(DamageError, match="inference/20240101-000"):
        predictor.refresh()
    assert predictor.dump == "20240101/1"
    assert_serves(predictor, served)
    job.run_pass(base=True)
    assert predictor.refresh()
    assert_serves(predictor, job.scores())


def test_a_predictor_that_fell_behind_retention_loads_the_newest_base_and_its_deltas(job, tmp_path):
    predictor = Predictor(tmp_path)
    folders = [job.run_pass(base=number == 2, retain=True) for number in range(6)]
    assert not (tmp_path / folders[0]).exists()
    assert predictor.refresh()
    assert_serves(predictor, job.scores())


def test_a_dump_that_retention_removes_while_it_is_read_gives_way_to_the_newer_one(
    job, tmp_path, monkeypatch
):
    predictor, doomed, read = Predictor(tmp_path), job.run_pass(), dumps.read_manifest

    def overtake(output, ref):
        while ref.path == doomed and (tmp_path / doomed).exists():
            job.run_pass(base=True, retain=True)
        return read(output, ref)

    monkeypatch.setattr(dumps, "read_manifest", overtake)
    assert predictor.refresh()
    assert not (tmp_path / doomed).exists()
    assert_serves(predictor, job.scores())


def test_a_delta_under_other_settings_brings_those_along(job, tmp_path):
    predictor = Predictor(tmp_path)
    job.config = job_config({"dense": [{"name": "price", "column": "cost"}]})
    job.run_pass()
    assert predictor.refresh()
    renamed = {"cost" if name == "price" else name: column for name, column in REQUEST.items()}
    assert_allclose(predictor.predict(renamed), job.scores(), atol=1e-6)


def test_a_pinned_predictor_stays_at_its_dump(job, tmp_path):
    job.run_pass()
    second = job.scores()
    job.run_pass()
    predictor = Predictor(tmp_path, at="2024-01-01/0002")
    job.run_pass()
    assert not predictor.refresh()
    assert_serves(predictor, second)
    with pytest.raises(UserError, match="no dump of 20240102/1; choose one of 20240101/4, 20240101/3"):
        Predictor(tmp_path, at="20240102/1")


def test_a_request_during_an_update_gets_the_old_model_without_waiting(job, tmp_path, monkeypatch):
    predictor, before, apply, answers = Predictor(tmp_path), job.scores(), Layer.apply, []
    job.run_pass()

    def apply_and_ask(layer, *change):
        apply(layer, *change)
        answers.append(predictor.predict(REQUEST))

    monkeypatch.setattr(Layer, "apply", apply_and_ask)
    assert predictor.refresh()
    assert len(answers) >= 4
    assert_allclose(answers, [before] * len(answers), atol=1e-6)
    assert_serves(predictor, job.scores())


def test_threads_only_ever_see_whole_models(job, tmp_path):
    predictor, done = Predictor(tmp_path), threading.Event()
    models = [predictor.predict(REQUEST)]

    def keep_asking():
        seen = {predictor.predict(REQUEST).tobytes()}
        while not done.wait(0.001):
            seen.add(predictor.predict(REQUEST).tobytes())
        return seen

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            for number in range(10):
                job.run_pass(base=number == 5)
                predictor.refresh()
                models.append(predictor.predict(REQUEST))
        finally:
            done.set()
    assert set().union(*(asker.result() for asker in askers)) <= {scores.tobytes() for scores in models}


@pytest.mark.parametrize("key", ["command", "reader"])
def test_a_program_that_the_manifest_names_runs_only_for_files(tmp_path, key):
    trace, script = tmp_path / "ran", tmp_path / "parse.py"
    script.write_text(
        f"import sys\nopen({str(trace)!r}, 'w')\n"
        "def read(path):\n    from pyarrow import csv\n    return csv.read_csv(path).to_batches()\n"
        "if __name__ == '__main__':\n    print(sys.stdin.read())\n"
    )
    named = {"command": [sys.executable, str(script)], "reader": f"{script}:read"}
    Publisher(tmp_path / "out", job_config({key: named[key]})).run_pass()
    predictor = Predictor(tmp_path / "out")
    scores = predictor.predict(REQUEST)
    assert not trace.exists()
    pd.DataFrame(REQUEST).to_csv(tmp_path / "rows.csv", index=False)
    assert_array_equal(predictor.predict(tmp_path / "rows.csv"), scores)
    assert trace.exists()


def test_the_predictor_imports_nothing_of_the_trainer_and_a_step_none_of_torchs_slow_parts(pytestconfig):
    """One test for both, since a new interpreter takes seconds to import torch."""
    code = """if True:
        import sys
        from ps_trainer import Predictor
        print(*sys.modules)
        from tests.models.in_process import *
        config = configure("deepfm")
        learn(network_of(config), random_inputs(config, 4))
        print(*sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True)
    to_predict, to_train = (set(line.split()) for line in printed.splitlines())
    assert {"ps_trainer.serving.model", "ps_trainer.store.models"} <= to_predict
    assert not to_predict & {"passes", "server", "worker", "ps_trainer.wire", "ps_trainer.launch"}
    assert not to_train & {"torch._dynamo", "sympy"}
