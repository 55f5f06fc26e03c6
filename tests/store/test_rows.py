"""Keys on their way through checkpoints and dumps."""

import numpy as np
import pytest

from ps_trainer.background import in_background
from ps_trainer.clock import Pass
from ps_trainer.errors import UserError
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, read_keys, write_checkpoint_rows, write_dump_rows
from ps_trainer.store.snapshot import Manifest, fresh_folder, read_arrays
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Tables
from tests.store.commits import SPEC
from tests.table.driving import contents, ids_in, make_config, make_keys, push

PASS = Pass(0, 60, 60)
MIXED = [
    "a",
    {"name": "b", "dim": 4, "optimizer": {"name": "adam"}},
    {"name": "c", "optimizer": {"name": "sgd"}},
]


@pytest.fixture
def output(tmp_path):
    return Output(tmp_path)


def cluster(config, count=1):
    return [Tables.of(config, shard, count) for shard in range(count)]


def save(output, servers, full):
    folder = fresh_folder("checkpoints", PASS)
    files = [
        info
        for tables in servers
        for info in write_checkpoint_rows(output, folder, tables.capture(Since.CHECKPOINT, full=full))
    ]
    return Manifest(folder, PASS, SPEC, files=tuple(files), servers=len(servers))


def load(output, chain, config, count=1):
    servers = cluster(config, count)
    assert [load_rows(output, chain, tables) for tables in servers] == list(map(len, servers))
    return servers


def dump(output, tables, config, base):
    folder = fresh_folder("inference", PASS)
    return Manifest(
        folder,
        PASS,
        SPEC,
        files=tuple(write_dump_rows(output, folder, tables.capture(Since.DUMP, full=base), config.dump)),
    )


def replay(output, chain, tables):
    weights = {}
    for manifest in chain:
        for chunk in read_keys(output, manifest, tables.layout):
            keys = list(zip(chunk.keys.tables.tolist(), chunk.keys.ids.tolist(), strict=True))
            if chunk.columns:
                weights.update(zip(keys, chunk.columns["weights"].tolist(), strict=True))
            else:
                for key in keys:
                    weights.pop(key, None)
    return weights


def train(servers, rng, day):
    chosen = rng.choice(3000, 500, replace=False)
    push(servers, make_keys(chosen // 3, chosen % 3), rng.integers(1, 4, 500), rng.integers(0, 2, 500), day)


@pytest.mark.parametrize(("seed", "decay"), [(0, 1), (1, 0.8)])
def test_increments_across_any_resizing_restore_a_run_that_never_stopped(output, seed, decay):
    config = make_config(MIXED, admit_after=3, admission_mb=1, expire_days=2, decay=decay)
    rng = np.random.default_rng(seed)
    steady, resized, chain = cluster(config), cluster(config, 2), []
    for day, count in enumerate([2, 3, 3, 1, 2, 5, 1]):
        train(steady + resized, rng, day)
        evicted = [tables.end_day(day) for tables in steady + resized]
        train(steady + resized, rng, day + 1)  # some of the evicted come back before the checkpoint
        chain.append(save(output, resized, full=not chain))
        resized = load(output, chain, config, count)
        assert contents(*resized) == contents(*steady)
    assert evicted[0] > 0
    assert contents(*load(output, [save(output, steady, full=True)], config)) == contents(*resized)


@pytest.mark.parametrize("full", [True, False])
def test_a_capture_keeps_its_keys_while_pushes_change_them_and_the_table_grows(output, full):
    config, rng = make_config(), np.random.default_rng(0)
    tables, folder = Tables.of(config), fresh_folder("checkpoints", PASS)
    push(tables, make_keys(np.arange(20_000)))
    before, captured = contents(tables), tables.capture(Since.CHECKPOINT, full=full)
    push(tables, make_keys(np.arange(0, 24_000, 7)))
    writing = in_background("writer", lambda: write_checkpoint_rows(output, folder, captured))
    while not writing.done():
        push(tables, make_keys(np.unique(rng.integers(0, 2 * len(tables), 2000))))
    manifest = Manifest(folder, PASS, SPEC, files=tuple(writing.result()))
    assert sum(info.count for info in manifest.files) == 20_000
    assert contents(*load(output, [manifest], config)) == before
    assert contents(*load(output, [manifest, save(output, [tables], full=False)], config)) == contents(tables)


def test_nothing_counts_as_changed_after_a_save_or_a_load(output):
    config = make_config(expire_days=1, admit_after=2, admission_mb=1)
    servers = cluster(config)
    push(servers, make_keys([1, 2]), shows=[1, 2])
    chain = [save(output, servers, full=True)]
    servers[0].end_day(1)
    chain.append(save(output, servers, full=False))
    assert {info.role for info in chain[1].files} == {"deleted", "admission"}
    assert save(output, servers, full=False).files == ()
    assert save(output, load(output, chain, config), full=False).files == ()


def test_touching_a_hundredth_of_the_keys_writes_under_three_hundredths(output):
    servers = cluster(make_config())
    push(servers, make_keys(np.arange(100_000)))
    full = save(output, servers, full=True)
    push(servers, make_keys(np.arange(0, 100_000, 100)))
    increment = save(output, servers, full=False)
    assert len(full.files) > 1
    assert [sum(info.count for info in each.files) for each in (full, increment)] == [100_000, 1000]
    assert sum(info.size for info in increment.files) < 0.03 * sum(info.size for info in full.files)


def test_tables_are_matched_by_name_and_another_optimizer_starts_afresh(output):
    servers = cluster(make_config(["a", "b", "gone"]))
    push(servers, make_keys([1, 2, 3], [0, 1, 2]))
    config = make_config(["new", {"name": "b", "optimizer": {"name": "adam"}}, "a"])
    old, new = contents(*servers), contents(*load(output, [save(output, servers, full=True)], config))
    assert new == {("a", 1): old["a", 1], ("b", 2): (1, 0, 0, old["b", 2][3][:9] + [0] * 19)}


def test_another_dim_is_refused_with_both_values(output):
    servers = cluster(make_config())
    push(servers, make_keys([1], 1))
    with pytest.raises(UserError, match=r'table "b" has dim 9 .* and 4 in the config'):
        load(output, [save(output, servers, full=True)], make_config(dim=4))


@pytest.mark.parametrize(("megabytes", "admitted"), [(1, {7}), (2, set())])
def test_admission_counts_outlast_new_features_but_not_a_new_size(output, megabytes, admitted):
    servers = cluster(make_config(["a"], admit_after=2, admission_mb=1))
    push(servers, make_keys([7]))
    config = make_config(["new", "a"], admit_after=2, admission_mb=megabytes)
    servers = load(output, [save(output, servers, full=True)], config, 3)
    push(servers, make_keys([7], 1))
    assert ids_in(*servers) == admitted


@pytest.mark.parametrize("min_score", [0, 3])
def test_a_base_and_its_deltas_equal_a_new_base(output, min_score):
    config = make_config(MIXED, {"dump": {"min_score": min_score}}, decay=0.5, expire_days=3, max_keys=1000)
    rng, tables, chain = np.random.default_rng(0), Tables.of(config), []
    for day in range(6):
        train(tables, rng, day)
        tables.end_day(day)
        tables.enforce_cap()
        save(output, [tables], full=False)
        train(tables, rng, day + 1)
        chain.append(dump(output, tables, config, base=not chain))
    published = replay(output, chain, tables)
    assert published == replay(output, [dump(output, tables, config, base=True)], tables)
    assert len(published) == sum(
        shows + 10 * clicks >= min_score for shows, clicks, *_ in contents(tables).values()
    )


def test_a_float16_dump_holds_only_weights_and_they_stay_finite(output):
    config = make_config(["a"], {"dump": {"dtype": "float16"}}, optimizer={"name": "sgd"}, bounds=(-1e9, 1e9))
    tables = Tables.of(config)
    push(tables, make_keys([1]), lr=1e6)
    manifest = dump(output, tables, config, base=True)
    arrays = read_arrays(output, manifest, manifest.files[0])
    assert set(arrays) == {"about", "id", "table", "weights"}
    assert arrays["weights"].dtype == np.float16
    assert np.abs(arrays["weights"]).max() == 65504
