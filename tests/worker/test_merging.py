"""How many batches make one push."""

from collections import Counter
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import pytest

from passes.execution.dispatch import lowest, unfinished
from ps_trainer.config import load
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.strategies import STRATEGIES
from ps_trainer.wire.messages import DONE, Assignment
from worker.chunks import read_chunks
from worker.push_size import id_limit


def splits_of(site, *sizes):
    site.write_pass(0, *sizes)
    data = load(site.write_config()).dataset
    return Reader(data, batch_size=32), cut(list_files(str(site.partition(0)), data), data)


@pytest.mark.parametrize(
    ("settings", "rows_before", "done", "batches"),
    [
        ({}, 0, 31, 1),
        ({}, 0, 32, 2),
        ({}, 32 * 32, 32, 3),
        ({}, 0, 10_000, 12),
        ({"cluster.servers": 6}, 0, 10_000, 12),
        ({"cluster.servers": 16}, 0, 15, 1),
        ({"cluster.servers": 16}, 0, 160, 11),
        ({"cluster.servers": 16}, 0, 10_000, 32),
        ({"cluster.servers": 200}, 0, 10_000, 400),
        ({"cluster.servers": 16, "train.merge_steps": 9}, 0, 0, 9),
        ({"train.accumulate": 2}, 0, 10_000, 2),
        ({"train.strategy": "half_async"}, 0, 10_000, 4),
        ({"train.strategy": "sync"}, 0, 10_000, 1),
        ({"train.strategy": "geo", "train.push_num": 70}, 0, 0, 70),
    ],
)
def test_only_async_merges_more_as_a_pass_goes_on_and_with_more_servers(
    site, settings, rows_before, done, batches
):
    site.settings |= settings
    config = load(site.write_config())
    computation = object.__new__(resolve_name(STRATEGIES[config.train.strategy].computation))
    computation.config, computation.task = config, SimpleNamespace(rows_done=rows_before)
    assert computation.batches_per_push(done) == batches


def test_a_small_memory_cap_keeps_pushes_small(site):
    def limit(**settings):
        return id_limit(load(site.write_config(), settings))

    assert limit(**{"embedding.memory_mb": 80}) == 64_000 < limit()
    assert limit(**{"embedding.memory_mb": 80, "cluster.servers": 2}) == 128_000
    assert limit(**{"embedding.memory_mb": 8000}) == limit()


def test_a_push_reaches_across_splits_but_not_across_the_position_of_a_server(site):
    reader, splits = splits_of(site, 3 * 32, 12 * 32, 3 * 32)
    given = [
        Assignment(0, splits[0], 0),
        Assignment(1, splits[1], 2, cuts=(2, 5)),
        Assignment(2, splits[2], 0),
    ]
    assert [chunk.batches for chunk in read_chunks(reader, given, lambda _: 4, limit=None)] == [
        [(0, 0, DONE)],
        [(1, 2, 5)],
        [(1, 5, 9)],
        [(1, 9, DONE), (2, 0, 1)],
        [(2, 1, DONE)],
    ]


def test_a_push_of_rows_with_many_ids_ends_early(site):
    reader, (split,) = splits_of(site, 12 * 32)
    chunks = list(read_chunks(reader, [Assignment(0, split, 0)], lambda _: 100, limit=None, most_ids=300))
    assert [len(chunk.parts) for chunk in chunks] == [3] * 4  # a batch has about 112 ids


@pytest.mark.parametrize("seed", range(10))
def test_each_server_applies_each_batch_once_however_often_a_worker_dies_in_mid_push(site, seed):
    """A server decides by a push's first range alone whether it has had the push."""
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 7, 6)
    reader, splits = splits_of(site, *(32 * sizes))
    servers, applied, deaths = [{}, {}, {}], [Counter(), Counter(), Counter()], 0
    while todo := unfinished(splits, lowest(servers), servers):
        random.shuffle(todo)
        size = int(random.integers(2, 9))
        for chunk in read_chunks(reader, todo, lambda _, size=size: size, limit=None):
            dies = random.random() < 0.4 or not deaths
            for server in random.permutation(3)[: random.integers(1, 3) if dies else 3]:
                gap = chunk.batches[0].first - servers[server].get(chunk.batches[0].split, 0)
                assert gap <= 0
                if gap == 0:
                    servers[server].update((each.split, each.stop) for each in chunk.batches)
                    applied[server].update(part[:2] for part in chunk.parts)
            deaths += dies
            if dies:
                break
    assert applied == [Counter((split, at) for split, size in enumerate(sizes) for at in range(size))] * 3


def test_the_next_split_is_parsed_meanwhile_and_gives_the_same_batches(site, monkeypatch):
    reader, splits = splits_of(site, 6 * 32, 200)
    with (site.partition(0) / "part-1.csv").open("a") as file:
        file.write("0,maybe,1,1,1,\n")
    splits[1] = splits[1]._replace(stop=splits[1].stop + 15, file_size=splits[1].file_size + 15)
    given = [Assignment(number, split, 0) for number, split in enumerate(splits)]
    late = list(read_chunks(reader, given[:1], lambda _: 1, limit=None, more=given[1:]))

    opened, blocks = [], reader._blocks
    monkeypatch.setattr(reader, "_blocks", lambda split: opened.append(split) or blocks(split))
    chunks = read_chunks(reader, given, lambda _: 1, limit=None)
    early = [next(chunks), next(chunks)]
    assert opened == splits
    for one, other in zip([*early, *chunks], late, strict=True):
        assert one[1:] == other[1:]
        np.testing.assert_array_equal(one.rows.ids, other.rows.ids)
    assert opened == splits
    assert [chunk.left_out for chunk in late if chunk.left_out] == [{"bad": 1}]
