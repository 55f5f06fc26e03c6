"""Tables beyond their memory, and on several threads, against plain ones."""

import errno
import os
import threading

import numpy as np
import pytest

from ps_trainer.errors import Failure, UserError
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, write_checkpoint_rows
from ps_trainer.store.snapshot import Manifest, fresh_folder
from ps_trainer.table import table as table_module
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Tables
from ps_trainer.table.spill import buckets
from ps_trainer.table.system.scratch import Scratch, ScratchArray
from tests.store.commits import SPEC
from tests.store.test_rows import PASS, dump, replay, save
from tests.table.driving import fingerprint, make_config, make_keys, push

FEATURES = ["a", {"name": "b", "dtype": "float16", "optimizer": "adam", "admit_after": 2}]


def capped(tmp_path, **embedding):
    settings = {"memory_mb": 4, "spill_path": str(tmp_path), "admission_mb": 1, "stats": [2]} | embedding
    return make_config(FEATURES, {"dump": {"min_score": 2}}, **settings)


def train(servers, rng, day, steps=6, size=4000):
    for _ in range(steps):
        chosen = np.unique((rng.random(size) ** 2 * 100_000).astype(int))
        shows, clicks = rng.integers(1, 4, len(chosen)), rng.integers(0, 2, len(chosen))
        push(servers, make_keys(chosen // 2, chosen % 2), shows, clicks, day)


def on_disk(tables):
    return sum(len(table.parts[-1]) for table in tables)


def test_a_spilled_table_trains_evicts_and_saves_as_one_in_memory_does(tmp_path):
    config, rng = capped(tmp_path, decay=0.8, expire_days=3, max_keys=30_000), np.random.default_rng(0)
    output, plain, spilled = Output(tmp_path / "output"), Tables.of(config), Tables.of(config, may_spill=True)
    checkpoints, dumps = [], {plain: [], spilled: []}
    for day in range(5):
        train([plain, spilled], rng, day)
        for tables, chain in dumps.items():
            tables.settle_stats(day + 1)
            tables.end_day(day)
            tables.enforce_cap()
            chain.append(dump(output, tables, config, base=not day))
        checkpoints.append(save(output, [spilled], full=not day))
        assert fingerprint(spilled) == fingerprint(plain)
        assert spilled.nbytes < 3 << 20
    assert len(spilled) == 30_000 > on_disk(spilled) > 10_000
    assert replay(output, dumps[spilled], spilled) == replay(output, dumps[plain], plain)
    resized = [Tables.of(config, shard, 2, may_spill=True) for shard in range(2)]
    for tables in resized:
        load_rows(output, checkpoints, tables)
        assert on_disk(tables)
    assert fingerprint(*resized) == fingerprint(plain)
    assert os.listdir(tmp_path) == ["output"]


def test_a_capture_holds_while_its_keys_move_and_their_file_is_replaced(tmp_path):
    config, rng, output = capped(tmp_path), np.random.default_rng(0), Output(tmp_path / "output")
    tables, loaded = Tables.of(config, may_spill=True), Tables.of(config)
    train(tables, rng, 0)
    before, captured = fingerprint(tables), tables.capture(Since.CHECKPOINT, full=True)
    train(tables, rng, 0, steps=25)
    assert tables[0].parts[-1]._file is not captured.rows[0][-1].file
    folder = fresh_folder("checkpoints", PASS)
    files = write_checkpoint_rows(output, folder, captured)
    load_rows(output, [Manifest(folder, PASS, SPEC, files=tuple(files))], loaded)
    assert fingerprint(loaded) == before


def test_keys_on_disk_stay_apart_where_their_hashes_collide(tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_hashes", lambda keys, _: keys.ids // np.uint64(50) << np.uint64(28))
    table, keys = (
        Tables.of(capped(tmp_path), may_spill=True)[0],
        make_keys(np.arange(800) // 2 * 2, np.arange(800) % 2),
    )
    for _ in range(3):
        table.spill(table.insert(keys) if not len(table.parts[-1]) else table.find(keys))
        assert (table.fetch(make_keys([1, 3])) == -1).all()
        rows = table.fetch(keys.take(slice(None, None, 3)))
        assert len(table) == len(rows)
        rows = table.fetch(keys)
        np.testing.assert_array_equal(table.records[["id", "table"]][rows].tolist(), np.transpose(keys))


def test_weights_on_disk_that_are_not_finite_are_found(tmp_path):
    tables = Tables.of(capped(tmp_path), may_spill=True)
    push(tables, make_keys([1, 2]))
    tables[0].records["weights"][1] = np.nan
    tables[0].spill(np.arange(2, dtype=np.int32))
    assert not len(tables[0]) and not tables.finite()


def test_a_full_disk_and_a_missing_folder_name_the_setting(tmp_path, monkeypatch):
    with pytest.raises(
        UserError, match=r"embedding.spill_path: cannot make a file in .*absent: No such file"
    ):
        Tables.of(capped(tmp_path / "absent"), may_spill=True)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tables = Tables.of(capped(tmp_path), may_spill=True)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(
        Failure, match=r"embedding.spill_path: cannot keep keys in .*No space left.*Make room"
    ):
        train(tables, np.random.default_rng(0), 0, steps=20)


def test_a_read_that_fails_is_an_error_whether_or_not_it_was_asked_for_first(tmp_path):
    array = ScratchArray(Scratch(str(tmp_path), "here"), np.dtype(np.int64))
    array.write(0, np.arange(10))
    for array._is_cached in (True, False):
        assert array.take(np.array([7, 2], np.int32)).tolist() == [7, 2]
    with pytest.raises(Failure, match="a read came back short"):
        array.take(np.array([7, 10], np.int32))


def test_any_number_of_threads_gives_the_same_bits(tmp_path, monkeypatch):
    count, used = table_module._count, set()
    monkeypatch.setattr(table_module, "_count", lambda *args: (used.add(threading.get_ident()), count(*args)))
    servers = [Tables.of(capped(tmp_path), threads=threads) for threads in (1, 2, 5)]
    train(servers, np.random.default_rng(0), 0, steps=3, size=90_000)
    assert len(used) > 2
    keys, read = make_keys(range(60_000), 1), set()
    for tables in servers:
        tables.settle_stats(1)
        rows = tables[1].find(keys)
        read.add((rows.tobytes(), tables[1].gather(rows).tobytes(), tables[1].counts(rows).tobytes()))
    assert (
        len(read) == len({b"".join(table.records.tobytes() for table in tables) for tables in servers}) == 1
    )
