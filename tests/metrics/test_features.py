"""Coverage, unknown ids, drift, and features that go empty."""

import numpy as np
import pytest

from ps_trainer.config import Config
from ps_trainer.data.reader import Reader
from ps_trainer.metrics.drift import FeatureHistory
from ps_trainer.metrics.features import FeatureCounter, summarize_features
from ps_trainer.table.layout import Layout
from ps_trainer.table.lookup import Lookup


def configure(**features):
    data = {"path": "%Y%m%d%H", "label": "click"} | features
    return Config(output="out", passes={"days": "20240101+"}, data=data)


def count(config, columns, known_below=0):
    rows, lookup = (
        Reader(config.dataset, batch_size=1).from_columns(columns),
        Lookup(config.spec, Layout(config.tables)),
    )
    indexed = lookup.index(rows, servers=2)
    absent = [keys.ids >= known_below for keys in indexed.keys]
    return FeatureCounter(config.dataset, lookup.feature_groups).count(rows, indexed.places, absent)


def test_coverage_counts_rows_with_a_value_and_unknown_counts_ids():
    sparse = [
        {"name": "tags", "dim": 3},
        {"name": "city", "missing": "none"},
        {"name": "price", "buckets": [1]},
    ]
    config = configure(sparse=sparse, dense=["price", {"name": "vector", "size": 2}])
    columns = {
        "tags": [[1, 2, 7], [], [7, 8], None],
        "city": [1, None, None, None],
        "price": [0.0, 0.0, None, 3.0],
        "vector": [[0, 1], None, [2, 3], None],
    }
    assert summarize_features(config.dataset, count(config, columns, known_below=5)) == {
        "tags": {"coverage": 0.5, "unknown": 0.6},
        "city": {"coverage": 0.25, "unknown": 0},
        "price": {"coverage": 0.75, "unknown": 0},
        "price (dense)": {"coverage": 0.75, "unknown": None},
        "vector": {"coverage": 0.5, "unknown": None},
    }


@pytest.mark.parametrize(("rows", "tolerance"), [(200, 0.15), (20_000, 0.03)])
def test_drift_is_the_share_of_values_that_moved_and_not_chance(rows, tolerance):
    config, rng = configure(sparse=["steady", "city"], dense=["price"]), np.random.default_rng(0)
    history = FeatureHistory(config.dataset)

    def drifts(moved=0.0, factor=1):
        columns = {"steady": rng.integers(0, 10**6, rows), "price": rng.uniform(1, 2, rows) * factor}
        columns["city"] = np.where(rng.random(rows) < moved, 9, rng.integers(0, 4, rows))
        return [own["drift"] for own in history.observe(count(config, columns), 60)[0].values()]

    assert drifts() == [None] * 3
    for _ in range(3):
        assert drifts() == pytest.approx([0, 0, 0], abs=tolerance)
    assert drifts(moved=0.5, factor=2) == pytest.approx([0, 0.5, 1], abs=tolerance)


def test_a_feature_is_empty_from_a_pass_that_should_have_had_values_until_it_has_them_again():
    config = configure(sparse=["city", "rare", "never"])
    history = FeatureHistory(config.dataset)

    def observe(rows, city):
        nonlocal history
        columns = {"city": [city] * rows, "rare": [city] + [None] * (rows - 1), "never": [None] * rows}
        figures, gone = history.observe(count(config, columns), 60)
        stored, history = history.to_arrays(), FeatureHistory(config.dataset)
        history.load_arrays(stored)
        return [name for name, own in figures.items() if own["empty"]], list(gone)

    assert observe(500, 1) == ([], [])
    assert observe(3, None) == ([], [])
    assert observe(500, None) == (["city"], ["city"])
    assert [observe(rows, None) for rows in [500] * 300 + [3]] == [(["city"], [])] * 301
    assert observe(500, 1) == ([], [])


def test_small_passes_add_up_to_an_alarm_but_a_rare_feature_raises_none():
    config, rng = configure(sparse=["city", "rare"]), np.random.default_rng(0)
    history, alarms = FeatureHistory(config.dataset), {}
    for number in range(300):
        rare = [1 if draw < 0.01 else None for draw in rng.random(8)]
        _, gone = history.observe(
            count(config, {"city": [1 if number < 200 else None] * 8, "rare": rare}), 60
        )
        alarms |= dict.fromkeys(gone, number)
    assert alarms == {"city": 202}


def test_drift_is_measured_against_a_day_however_short_the_passes():
    config = configure(sparse=["city"])
    old, new = (count(config, {"city": [city] * 1000}) for city in (1, 2))

    def drift_after_an_hour(minutes):
        history = FeatureHistory(config.dataset)
        for counts in [old] * (1440 // minutes) + [new] * (60 // minutes):
            history.observe(counts, minutes)
        return history.observe(new, minutes)[0]["city"]["drift"]

    assert drift_after_an_hour(1) == pytest.approx(drift_after_an_hour(60), abs=0.01)
