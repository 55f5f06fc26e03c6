"""Input past a limit is refused before it is unpacked, and input below one is read in bounded pieces."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from ps_trainer.config.data import SparseFeature
from ps_trainer.data import waste
from ps_trainer.data.features.transforms import Features
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.partition.cutting import Partitioner
from ps_trainer.data.pretrained import read_dim
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import BATCH_IDS
from ps_trainer.errors import UserError
from tests.data.reading import read, read_text, settings

CROSS = [{"name": "ab", "cross": ["a", "b"]}]


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def one_list(count):
    return pa.ListArray.from_arrays([0, count], np.zeros(count, np.int8))


@pytest.mark.parametrize("make", [lambda: one_list(17_000_000), lambda: repeated("x" * 2**20, 4000)])
def test_a_small_parquet_file_that_unpacks_hugely_is_refused_unread(tmp_path, monkeypatch, make):
    column = make()
    table = pa.table({"y": np.ones(len(column)), "a": column})
    parquet.write_table(table, tmp_path / "part", compression="zstd", store_schema=False)
    monkeypatch.setattr("ps_trainer.data.formats.arrow.blocks", None)
    with pytest.raises(UserError, match='column "a" of row group 1 unpacks to over the limit of 128 MiB'):
        read(tmp_path, settings(sparse="a"))


def test_init_from_has_the_same_limit(tmp_path):
    vector = pa.ListArray.from_arrays([0, 17_000_000], np.zeros(17_000_000, np.int8))
    parquet.write_table(pa.table({"id": [1], "embedding": vector}), tmp_path / "part", compression="zstd")
    with pytest.raises(
        UserError, match=r'init_from: .* "embedding" of row group 1 unpacks to over the limit'
    ):
        read_dim(SparseFeature(name="a", init_from=str(tmp_path / "part")), {})


def test_large_cells_of_a_table_are_unpacked_a_few_at_a_time(monkeypatch):
    reader, sizes, read_block = Reader(settings(sparse="a"), batch_size=1), [], Features.read
    monkeypatch.setattr(
        Features, "read", lambda self, block: sizes.append(len(block.text)) or read_block(self, block)
    )
    assert len(reader.from_columns({"a": repeated("x" * 2**20, 40)})) == 40
    assert max(sizes) <= 16 << 20
    with pytest.raises(UserError, match="row 1 of the input: is longer than the limit of 16 MiB"):
        reader.from_columns({"a": one_list(3_000_000)})


def test_a_batch_is_bounded_by_its_ids_and_loses_no_row(tmp_path):
    ids = list(range(300))
    table = pa.table({"y": [1, 0] * 15, "a": [ids] * 30, "b": [ids] * 30, "p": range(30)})
    parquet.write_table(table, tmp_path / "part")
    result = read(tmp_path, settings(sparse=CROSS, dense="p"))
    assert [len(batch) for batch in result.batches] == [BATCH_IDS // 90_000] * 2 + [8]
    assert result.joined.dense.ravel().tolist() == list(range(30))
    assert (result.joined.ids.reshape(30, 90_000) == result.joined.ids[:90_000]).all()


def test_a_request_whose_crosses_do_not_fit_is_refused():
    lists = [list(range(300))] * 200
    with pytest.raises(UserError, match=r"make 18,000,000 ids.*give fewer rows at a time"):
        Reader(settings(sparse=CROSS), batch_size=1).from_columns({"a": lists, "b": lists})


@pytest.mark.parametrize("line", [b"what\n", b"\n"])
def test_a_file_of_nothing_but_bad_lines_is_given_up(tmp_path, monkeypatch, line):
    monkeypatch.setattr(waste, "MOST_LINES", 10_000)
    with pytest.raises(UserError, match=r"12,28\d of 12,288 lines cannot be read, so the rest was not tried"):
        read_text(tmp_path, gzip.compress(b"y,a\n1,7\n" + line * 1_000_000), sparse="a")


@pytest.fixture
def long_line(tmp_path):
    (tmp_path / "part").write_bytes(b"y,a\n1,1704067200\n1," + b"7" * (20 << 20) + b"\n0,1704067201\n")
    return tmp_path / "part"


def test_the_splits_within_a_long_line_do_not_each_search_for_its_end(long_line, monkeypatch):
    sizes, read_at = [], lines.Source.read_at
    monkeypatch.setattr(
        lines.Source, "read_at", lambda self, at, size: sizes.append(size) or read_at(self, at, size)
    )
    result = read(long_line, settings(sparse="a", split_mb=1))
    assert len(result.rows) == 2 and "longer than the limit of 16 MiB" in result.bad[0].reason
    assert sum(sizes) < 6 * long_line.stat().st_size


def test_an_endless_line_ends_the_reading(long_line, monkeypatch):
    monkeypatch.setattr(lines, "MOST_BYTES", 17 << 20)
    with pytest.raises(UserError, match="has a line of over 17 MiB"):
        read(long_line, settings(sparse="a"))


def test_partition_refuses_a_long_line(long_line, tmp_path):
    with pytest.raises(UserError, match="line 3: is longer than the limit of 16 MiB"):
        Partitioner("a", tmp_path / "out").run(list_files(str(long_line), settings(sparse="a")))
