"""One suite that every format passes."""

import bz2
import gzip
import lzma
import random

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from ps_trainer.data import formats
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import Reader
from ps_trainer.data.sources.source import open_source
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from tests.data.reading import WRITERS, cut_at, read, read_splits, rows_for, settings_for

every_format = pytest.mark.parametrize("kind", [*formats.TEXT_FORMATS, "parquet"])
every_text_format = pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "parquet"])
COMPRESSIONS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def write(folder, kind, rows, change=bytes):
    path = folder / "part-0"
    path.write_bytes(change(WRITERS[kind](rows)))
    return path


@every_format
def test_rows_come_back_exactly_in_full_batches(tmp_path, kind):
    rows = rows_for(kind, 1, 700)
    result = read(write(tmp_path, kind, rows), settings_for(kind, format=kind), batch_size=64)
    assert result.rows == rows
    assert [len(batch) for batch in result.batches] == [64] * 10 + [60]
    assert not result.left_out
    for batch in result.batches:
        arrays = batch.labels, batch.dense, batch.ids, batch.offsets
        assert [array.dtype for array in arrays] == [np.float32, np.float32, np.uint64, np.int64]
        assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)
        assert batch.id_weights is None and batch.weights is None and batch.offsets[0] == 0


@every_format
@pytest.mark.parametrize("count", [1, 50])
def test_the_format_is_told_from_the_content(tmp_path, kind, count):
    data = settings_for(kind)
    for seed in range(5):
        (file,) = list_files(str(write(tmp_path, kind, rows_for(kind, seed, count))), data)
        with open_source(file, data) as source:
            assert formats.detect(source, ["y", "1", "2", "3", "4"]) == kind


@every_format
def test_no_row_is_lost_or_repeated_wherever_a_split_ends(tmp_path, kind):
    rows = rows_for(kind, 2, 7 if kind == "parquet" else 3)
    path, reader = write(tmp_path, kind, rows), Reader(settings_for(kind, format=kind), batch_size=8)
    for position in range(1, path.stat().st_size, 29 if kind == "parquet" else 1):
        assert read_splits(reader, cut_at(path, position)).rows == rows, position


@every_format
def test_a_large_file_is_cut_into_splits_that_hold_every_row_once(tmp_path, kind):
    rows, data = rows_for(kind, 3, 600), settings_for(kind, split_mb=0.005)
    path = write(tmp_path, kind, rows)
    splits = cut(list_files(str(path), data), data)
    assert len(splits) > 3 and sum(split.size for split in splits) == path.stat().st_size
    assert read(path, data).rows == rows


@every_text_format
@pytest.mark.parametrize("block_bytes", [1, 100, 1000])
def test_lines_may_straddle_and_outgrow_the_window(tmp_path, monkeypatch, kind, block_bytes):
    monkeypatch.setattr(lines, "BLOCK_BYTES", block_bytes)
    rows = rows_for(kind, 4, 60)
    assert read(write(tmp_path, kind, rows), settings_for(kind), batch_size=7).rows == rows


@every_text_format
@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_a_compressed_file_is_one_split_and_must_be_whole(tmp_path, kind, compression):
    rows, data, compress = (
        rows_for(kind, 5, 60),
        settings_for(kind, split_mb=0.001),
        COMPRESSIONS[compression],
    )
    path = write(tmp_path, kind, rows, lambda content: compress(content[:999]) + compress(content[999:]))
    assert len(cut(list_files(str(path), data), data)) == 1
    assert read(path, data).rows == rows
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(UserError, match="part-0: cannot be read"):
        read(path, data)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_damaged_compressed_bytes_are_a_wrong_file_and_no_outage(tmp_path, compression):
    content = COMPRESSIONS[compression](WRITERS["csv"](rows_for("csv", 5, 60)))
    (tmp_path / "part").write_bytes(content[:10] + b"\xff" * 40 + content[50:])
    with pytest.raises(UserError, match="part: cannot be read"):
        read(tmp_path, settings_for("csv"))


@pytest.mark.parametrize("zeros", [1, 100])
def test_zero_bytes_at_the_start_cost_one_row_and_are_no_encoding(tmp_path, zeros):
    rows = rows_for("slot", 6, 10)
    result = read(write(tmp_path, "slot", rows, lambda content: bytes(zeros) + content), settings_for("slot"))
    assert result.rows == rows[1:] and result.left_out == {"bad": 1}


@every_text_format
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda content: b"\xef\xbb\xbf" + content, id="bom"),
        pytest.param(lambda content: content.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(lambda content: content.replace(b"\n", b"\r"), id="cr"),
        pytest.param(lambda content: content.decode().encode("utf-16"), id="utf-16"),
        pytest.param(lambda content: content.decode().encode("utf-16-be"), id="utf-16 without bom"),
        pytest.param(lambda content: content.decode().encode("utf-32"), id="utf-32"),
        pytest.param(lambda content: b"\n" + content.replace(b"\n", b"\n \n\n"), id="blank lines"),
        pytest.param(lambda content: content.replace(b"\n", b" \n"), id="trailing space"),
        pytest.param(lambda content: content[:-1], id="no final newline"),
    ],
)
def test_how_the_text_was_saved_makes_no_difference(tmp_path, kind, change):
    rows = rows_for(kind, 6, 40)
    result = read(write(tmp_path, kind, rows, change), settings_for(kind, split_mb=0.002))
    assert (result.rows, result.bad) == (rows, [])


@every_text_format
def test_bad_rows_are_counted_with_their_true_lines_in_any_split(tmp_path, kind):
    rows = rows_for(kind, 7, 2000)
    content = WRITERS[kind](rows).splitlines(keepends=True)
    numbers = sorted(random.Random(7).sample(range(2, 2000), 12))
    for number in numbers:
        content.insert(number - 1, b"1 what is this\n")
    (tmp_path / "part").write_bytes(b"".join(content))
    result = read(tmp_path, settings_for(kind, split_mb=0.04))
    assert result.rows == rows and result.left_out == {"bad": 12}
    assert [(bad.path, bad.line) for bad in result.bad] == [(str(tmp_path / "part"), n) for n in numbers]


@every_format
def test_nan_is_a_missing_number(tmp_path, kind):
    rows = rows_for(kind, 8, 30)
    path = write(tmp_path, kind, [*rows, rows[0]._replace(dense=[0.5, float("nan")])])
    assert read(path, settings_for(kind)).rows == [*rows, rows[0]._replace(dense=[0.5, 0])]


@every_format
@pytest.mark.parametrize("value", [float("inf"), 1e39])
def test_a_number_that_is_not_finite_never_reaches_the_model(tmp_path, kind, value):
    rows = rows_for(kind, 8, 30)
    path = write(tmp_path, kind, [*rows[:20], rows[0]._replace(dense=[0.5, value]), *rows[20:]])
    result = read(path, settings_for(kind))
    assert result.rows == rows and [bad.line for bad in result.bad] == [22 if kind == "csv" else 21]


@every_format
def test_labels_are_zero_or_one(tmp_path, kind):
    row = rows_for(kind, 9, 1)[0]
    path = write(tmp_path, kind, [row._replace(label=label) for label in (1.0, -1.0, -1.0, 2.0, 0.5)])
    result = read(path, settings_for(kind))
    assert [row.label for row in result.rows] == [1, 0, 0]
    assert all('column "y" holds' in bad.reason for bad in result.bad) and len(result.bad) == 2
    assert [
        row.label for row in read(path, settings_for(kind, label={"name": "y", "loss": "squared"})).rows
    ] == [1, -1, -1, 2, 0.5]
    assert len(read(path, settings_for(kind), labels_optional=True).rows) == 5


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "libsvm"])
def test_shuffling_and_sampling_do_not_depend_on_the_format_or_the_folder(tmp_path, kind):
    rows, keys = rows_for(kind, 10, 300), {"shuffle": True, "negative_rate": 0.5}
    (tmp_path / "other").mkdir()
    expected = read(write(tmp_path / "other", "slot", rows), settings_for("slot", **keys), seed=3)
    assert read(write(tmp_path, kind, rows), settings_for(kind, **keys), seed=3).rows == expected.rows


@every_format
def test_a_remote_file_is_read_like_a_local_one(tmp_path, kind):
    rows, url = rows_for(kind, 11, 200), f"memory://{tmp_path.name}/00"
    fsspec.filesystem("memory").pipe({f"{url}/part": WRITERS[kind](rows), f"{url}/_SUCCESS": b"not data"})
    assert read(url, settings_for(kind, split_mb=0.004)).rows == rows
