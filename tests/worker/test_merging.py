"""How many batches make one push."""

from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from ps_trainer.config import load
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.messages import Task


@pytest.mark.parametrize(
    ("settings", "megabytes", "batches"),
    [
        ({}, 0, 1),
        ({}, 127, 1),
        ({}, 128, 2),
        ({}, 10_000, 6),
        ({"train.merge_steps": 9}, 1, 9),
        ({"train.accumulate": 2}, 10_000, 2),
        ({"train.strategy": "half_async"}, 10_000, 4),
        ({"train.strategy": "sync"}, 10_000, 1),
        ({"train.strategy": "geo", "train.push_num": 70}, 1, 70),
    ],
)
def test_only_async_merges_by_the_size_of_the_pass(site, settings, megabytes, batches):
    site.settings |= settings
    config = load(site.write_config())
    computation = SimpleNamespace(config=config, task=Task(0, None, None, size=megabytes << 20))
    assert (
        resolve_name(STRATEGIES[config.train.strategy].computation).batches_per_push(computation) == batches
    )
