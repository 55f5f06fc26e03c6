"""The example config of each task runs, and learns."""

import shutil
from pathlib import Path

import pytest

from tests.jobs.harness import STRATEGIES
from tests.jobs.test_conversions import add_labels, log_twice
from tests.jobs.test_ranking import add_requests, add_tastes

CONFIGS = Path(__file__).parents[2] / "configs"
# By config: what makes its data, a metric, and what that must exceed in the last pass.
TASKS = {
    "conversions": (add_labels, "auc", 0.7),
    "late_conversions": (log_twice, "auc", 0.55),
    "ranking": (add_requests, "gauc", 0.7),
    "retrieval": (add_tastes, "recall_at_10", 0.28),  # by chance it is a quarter
    "phases": (None, "auc", 0.7),
}


def train_three_hours(site, config, *sizes, **options):
    """The examples have hourly passes. Each of these holds the same rows."""
    site.write_pass(3, *sizes, **options)
    for hour in ("21", "22", "23"):
        shutil.copytree(site.partition(3), site.partition(3).with_name(hour))
    site.command("train", config, "passes.days=202401012100..20240101", f"output={site.folder}/output")


def test_every_example_is_run_by_some_test():
    assert {path.stem for path in CONFIGS.iterdir()} == {*TASKS, *STRATEGIES}


@pytest.mark.parametrize("task", TASKS)
def test_an_example_learns(site, task):
    edit, metric, least = TASKS[task]
    config = shutil.copytree(CONFIGS, site.folder / "configs") / f"{task}.yaml"
    train_three_hours(site, config, 3000, 3000, edit=edit, users=50)
    assert site.passes(metric)[-1] > least
