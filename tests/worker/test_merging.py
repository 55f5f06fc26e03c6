"""How many batches make one push."""

from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from ps_trainer.config import load
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.messages import DONE, Assignment
from worker.chunks import read_chunks


@pytest.mark.parametrize(
    ("settings", "rows_before", "done", "batches"),
    [
        ({}, 0, 31, 1),
        ({}, 0, 32, 2),
        ({}, 32 * 32, 32, 3),
        ({}, 0, 10_000, 6),
        ({"train.merge_steps": 9}, 0, 0, 9),
        ({"train.accumulate": 2}, 0, 10_000, 2),
        ({"train.strategy": "half_async"}, 0, 10_000, 4),
        ({"train.strategy": "sync"}, 0, 10_000, 1),
        ({"train.strategy": "geo", "train.push_num": 70}, 0, 0, 70),
    ],
)
def test_only_async_merges_more_as_a_pass_goes_on(site, settings, rows_before, done, batches):
    site.settings |= settings
    config = load(site.write_config())
    computation = SimpleNamespace(config=config, task=SimpleNamespace(rows_done=rows_before))
    kind = resolve_name(STRATEGIES[config.train.strategy].computation)
    assert kind.batches_per_push(computation, done) == batches


def test_no_push_reaches_across_the_position_of_a_server(site):
    site.write_pass(0, 12 * 32)
    data = load(site.write_config()).dataset
    (split,) = cut(list_files(str(site.partition(0)), data), data)
    taken_over = [Assignment(0, split, position=2, cuts=(2, 5))]
    chunks = read_chunks(Reader(data, batch_size=32), taken_over, lambda _: 4, cross_splits=False, limit=None)
    assert [chunk.batches[0][1:] for chunk in chunks] == [(2, 5), (5, 9), (9, DONE)]
