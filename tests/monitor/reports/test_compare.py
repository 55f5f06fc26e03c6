import re

import numpy as np
import pytest
from scipy import stats

from ps_trainer.errors import UserError
from ps_trainer.monitor.reports.compare import compare, comparison_screen, judge_difference
from ps_trainer.monitor.wording import pass_name
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest, write_manifest
from tests.monitor.jobs import METRICS, NO_METRICS, commit, configure, hour, summary


@pytest.fixture
def run_of(tmp_path):
    def write(name, changes):
        output = Output(tmp_path / name)
        commit(
            output,
            [summary(hour(at), seen_before=False, **own) for at, own in changes.items()],
            hour(max(changes)),
        )
        return output

    return write


@pytest.mark.parametrize("passes", range(2, 11))
def test_the_noise_is_the_interval_of_a_paired_t_test(passes):
    differences = np.random.default_rng(passes).normal(0.01, 0.01, passes)
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    noise = judge_difference(differences, np.ones(passes), True)["noise"]
    assert noise == pytest.approx((high - low) / 2, rel=1e-3)


def test_equal_runs_whose_lead_lasts_some_passes_are_rarely_told_apart():
    rng = np.random.default_rng(0)
    leads = [np.convolve(rng.normal(size=207), np.ones(8), "valid") for _ in range(300)]
    verdicts = [judge_difference(lead, rng.integers(100, 1000, 200), True) for lead in leads]
    assert np.mean([each["significant"] for each in verdicts]) < 0.1


def test_runs_are_compared_where_all_have_the_metric(run_of):
    first = run_of("a", {0: {"auc": 0.1}, 1: {"auc": 0.7}, 2: {"auc": 0.6, "rows": 3000}, 3: {}, 4: {}})
    better = {1: {"auc": 0.75}, 2: {"auc": 0.651, "rows": 3000}, 3: {"auc": None}, 4: NO_METRICS, 5: {}}
    found = compare([first, run_of("b", better)])
    assert (found["passes"], found["first"]["pass"], found["last"]["pass"]) == (3, 2, 4)
    assert [run["metrics"]["auc"] for run in found["runs"]] == pytest.approx([0.675, 0.72525])
    verdicts = {key: own["verdict"] for key, own in found["runs"][1]["differences"].items()}
    assert verdicts == {"auc": "better", "logloss": "within noise", "pr_auc": "within noise"}
    assert re.search(r"2  0\.725\d +\+0\.050\d +±0\.00\d\d  better", comparison_screen(found))
    assert not found["warnings"]


def test_every_shared_label_is_compared_and_a_higher_loss_is_worse(run_of):
    def labelled(name, loss):
        labels = {"click": METRICS, "buy": METRICS | {"logloss": loss}}
        return run_of(name, {at: {"labels": labels} for at in range(3)})

    found = compare([labelled("a", 0.2), labelled("b", 0.3)])
    assert found["runs"][1]["labels"]["buy"]["differences"]["logloss"]["verdict"] == "worse"
    assert "buy logloss" in comparison_screen(found)


def test_one_pass_gives_no_verdict_and_other_rows_give_a_warning(run_of):
    text = comparison_screen(compare([run_of("a", {0: {}}), run_of("b", {0: {"auc": 0.9, "rows": 5}})]))
    assert "too few passes" in text
    assert "run 2 scored other rows than run 1 in 1 pass" in text


def test_runs_without_a_shared_pass_are_refused(run_of):
    with pytest.raises(UserError, match=r"(?s)share no pass.*20240101/1 to 20240101/1.*20240101/2 to"):
        compare([run_of("a", {0: {}}), run_of("b", {1: {}})])


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("20240102", None, ("20240102/1", "20240103/24", 48)),
        (None, "2024-01-02", ("20240101/1", "20240102/24", 48)),
        ("20240101/9", "20240102/10", ("20240101/9", "20240102/10", 26)),
        ("20240102/3", "20240102/3", ("20240102/3", "20240102/3", 1)),
    ],
)
def test_since_and_until_are_both_included(run_of, since, until, expected):
    found = compare([run_of(name, {at: {} for at in range(72)}) for name in "ab"], since, until)
    assert (pass_name(found["first"]), pass_name(found["last"]), found["passes"]) == expected
    assert found["runs"][1]["rows"] == 9000 * found["passes"]


@pytest.mark.parametrize(
    ("since", "until", "message"),
    [
        ("monday", None, '--since: "monday" is not a day'),
        (None, "20240101/0", "--until: .* is not a pass"),
        ("20240102", "20240101", "is later than --until"),
        ("20240102", None, "share no pass with rows from 20240102 to their end; widen"),
    ],
)
def test_a_range_that_holds_nothing_is_refused(run_of, since, until, message):
    with pytest.raises(UserError, match=message):
        compare([run_of(name, {0: {}}) for name in "ab"], since, until)


def test_the_settings_that_differ_are_shown(tmp_path):
    def run(name, **settings):
        config, output = configure(tmp_path / name, **settings), Output(tmp_path / name)
        manifest = Manifest("checkpoints/a", hour(0), config.spec, settings=config.public())
        commit(output, [summary(hour(0))], hour(0), checkpoint=write_manifest(output, manifest))
        return output

    data = {"sparse": [{"name": "user", "dim": 4}, "item"], "storage_options": {"secret": "hidden"}}
    plain, changed = run("a"), run("b", seed=1, model={"args": {"hidden": [8]}}, data=data)
    found = compare([plain, changed])
    assert found["settings"] == {
        "seed": [0, 1],
        "data.sparse": [["user"], ["user", "item"]],
        "data.sparse[user].embedding.dim": [None, 4],
        "model.args.hidden": [None, [8]],
    }
    assert re.search(r"\nseed +1  0\n +2  1\n", comparison_screen(found))
    assert "settings are the same" in comparison_screen(compare([plain, run("c")]))
