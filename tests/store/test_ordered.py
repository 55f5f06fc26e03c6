"""A table in the order of its ids, against the tables that were saved."""

import tracemalloc

import numpy as np
import pytest

from ps_trainer import UserError
from ps_trainer.store import ordered
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.snapshot import read_chain
from tests.serving.publishing import Publisher, job_config
from tests.table.driving import contents, make_keys, push


def in_order(job, table):
    return ordered.keys_in_order(
        job.output, read_chain(job.output, Donefile(job.output).last.checkpoint), table
    )


@pytest.mark.parametrize(("run_bytes", "dtype"), [(1, "float32"), (1000, "float16"), (1 << 20, "float32")])
def test_each_key_comes_once_with_its_last_values_through_increments_and_evictions(
    tmp_path, monkeypatch, run_bytes, dtype
):
    monkeypatch.setattr(ordered, "_SORTED_BYTES", run_bytes)
    monkeypatch.setattr(ordered, "_STRIDE", 3)
    job = Publisher(tmp_path, job_config(expire_days=1, dtype=dtype))
    held, evicted, returned = set(), set(), set()
    for _ in range(11):
        push(job.servers, make_keys([2**63, 2**64 - 1], 1), clicks=1, day=job.pass_.day_number)
        job.run_pass()
        saved = {id_: row for (table, id_), row in contents(*job.servers).items() if table == "item"}
        found = np.concatenate(list(in_order(job, "item")))
        columns = (found[name].tolist() for name in ("id", "shows", "clicks", "weights"))
        assert list(zip(*columns, strict=True)) == [
            (id_, shows, clicks, values[:4]) for id_, (shows, clicks, _, values) in sorted(saved.items())
        ]
        returned |= evicted & saved.keys()
        evicted, held = evicted | (held - saved.keys()), set(saved)
    assert returned and evicted - held


@pytest.mark.parametrize("spread", [1, 0x9E3779B97F4A7C15], ids=["counted ids", "hashed ids"])
def test_the_memory_does_not_grow_with_the_table(tmp_path, monkeypatch, spread):
    monkeypatch.setattr(ordered, "_SORTED_BYTES", 1 << 20)
    peaks = []
    for keys in (80_000, 320_000):
        job = Publisher(tmp_path / str(keys))
        push(job.servers, make_keys(np.arange(keys, dtype=np.uint64) * np.uint64(spread)))
        job.commit()
        tracemalloc.start()
        count = sum(map(len, in_order(job, "user")))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == keys
    assert peaks[1] < 1.3 * peaks[0]


def test_only_a_table_of_several_runs_needs_the_temporary_folder(tmp_path, monkeypatch):
    job = Publisher(tmp_path)
    job.run_pass()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert sum(map(len, in_order(job, "item")))
    monkeypatch.setattr(ordered, "_SORTED_BYTES", 1)
    monkeypatch.setattr(ordered, "_STRIDE", 1)
    with pytest.raises(UserError, match=r"TMPDIR: cannot make a file in .*absent"):
        in_order(job, "item")
