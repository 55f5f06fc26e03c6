"""Files as Spark, Hive, Hadoop, NumPy and `cat` leave them."""

import codecs
import gzip
import io
import pickle
import struct
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, orc, parquet

from ps_trainer.errors import UserError
from tests.data.reading import WRITERS, Row, plain_id, read, read_text, rows_for, settings, settings_for

TABLE = pa.table({"y": [1, 0], "a": [7, 9]})
ROWS, TEXT = [Row(1, [], [[7]]), Row(0, [], [[9]])], b"y,a\n1,7\n0,9\n"


def test_sparks_quotes_are_read_when_the_config_says_so(tmp_path):
    titles = ['a 32" screen, black', '"', "c:\\dir\\", 'two\nlines "x"', "plain"] * 100
    cells = [title.replace("\\", "\\\\").replace('"', '\\"') for title in titles]
    content = "a,y\n" + "".join(f'"{cell}",1\n' for cell in cells)
    result = read_text(tmp_path, content, sparse="a", escape="backslash", split_mb=0.0005)
    assert [row.ids for row in result.rows] == [[[plain_id(title)]] for title in titles]
    assert "set data.escape to backslash" in read_text(tmp_path, content, sparse="a").bad[0].reason


@pytest.mark.parametrize("header", ["y,a\n", '"y","a"\r\n', "\ufeffy,a\n", "y , a\n"])
@pytest.mark.parametrize("labels_optional", [False, True])
def test_a_header_that_comes_again_is_no_row(tmp_path, header, labels_optional):
    (tmp_path / "part").write_text(("y,a\n1,7\n" + header + "0,9\n") * 50)
    result = read(tmp_path, settings(sparse="a", split_mb=0.0001), labels_optional=labels_optional)
    assert [row.ids for row in result.rows] == [[[7]], [[9]]] * 50 and not result.left_out


def test_files_that_were_joined_with_their_columns_in_another_order_are_refused(tmp_path):
    with pytest.raises(UserError, match="line 3: is a second header with the columns in another order"):
        read_text(tmp_path, "y,a,b\n1,7,8\ny,b,a\n1,8,7\n", sparse=["a", "b"])


@pytest.mark.parametrize("kind", sorted(WRITERS.keys() - {"parquet"}))
def test_joined_files_may_each_start_with_a_byte_order_mark(tmp_path, kind):
    rows = rows_for(kind, 1, 10)
    (tmp_path / "part").write_bytes((codecs.BOM_UTF8 + WRITERS[kind](rows)) * 2)
    result = read(tmp_path, settings_for(kind))
    assert result.rows == rows * 2 and not result.bad


def test_numpys_default_text_is_read_with_a_space_as_delimiter(tmp_path):
    np.savetxt(tmp_path / "part", [[1, 7], [0, 9]], header="y a")
    assert (
        read(tmp_path, settings(sparse=[{"name": "a", "type": "number"}], format="csv", delimiter=" ")).rows
        == ROWS
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(TEXT),
        lambda path: path.write_text('{"y":1,"a":7}\n{"y":0,"a":9}\n'),
        lambda path: parquet.write_table(TABLE, path),
    ],
)
def test_a_hive_folder_gives_a_column_that_the_file_lacks(tmp_path, write):
    for value in "S%C3%A3o Paulo", "__HIVE_DEFAULT_PARTITION__", "de":
        (folder := tmp_path / f"country={value}" / "a=1").mkdir(parents=True)
        write(folder / "part")
    rows = read(tmp_path, settings(sparse=["country", "a"])).rows
    countries = [plain_id("São Paulo")], [], [plain_id("de")]
    assert [row.ids for row in rows] == [[country, [a]] for country in countries for a in (7, 9)]


@pytest.mark.parametrize(
    ("content", "columns"),
    [("7,0.5\n", ["a", "y", "p"]), ("7,1,0.5\n", ["a", "y", "p"]), ("1 7 1 0.5\n", ["y", "a", "p"])],
)
def test_a_file_without_a_header_needs_no_label_to_be_scored(tmp_path, content, columns):
    (tmp_path / "part").write_text(content * 3)
    rows = read(tmp_path, settings(sparse="a", dense="p", columns=columns), labels_optional=True).rows
    assert [row[1:] for row in rows] == [([0.5], [[7]])] * 3


def test_a_file_without_a_header_needs_its_label_to_be_trained(tmp_path):
    with pytest.raises(UserError, match=r"its rows have 2 fields, but data\.columns names 3"):
        read_text(tmp_path, "1,0.5\n", sparse="a", dense="p", columns=["a", "y", "p"])


def arrow_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write(table)


@pytest.mark.parametrize("write", [orc.write_table, feather.write_feather, arrow_stream])
def test_tables_that_pyarrow_reads_are_read(tmp_path, write):
    write(TABLE, str(tmp_path / "part"))
    assert read(tmp_path, settings(sparse="a", split_mb=0.0001)).rows == ROWS
    with pytest.raises(UserError, match="cannot be read"):
        read_text(tmp_path, (tmp_path / "part").read_bytes()[:-30], sparse="a")


@pytest.mark.parametrize("pack", [zlib.compress, lambda text: pa.compress(text, "lz4", asbytes=True)])
def test_deflate_and_lz4_frames_are_unpacked(tmp_path, pack):
    assert read_text(tmp_path, pack(TEXT), sparse="a").rows == ROWS


def hadoop_block(codec):
    packed = pa.compress(TEXT, codec, asbytes=True)
    return struct.pack(">II", len(TEXT), len(packed)) + packed


def tar_archive():
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("log.csv"))
    return archive.getvalue()


TFRECORD = struct.pack("<Q", 30) + b"\x9a\x17\xc2\x51" + b"\x0a\x1c" + bytes(32)
UNREAD = {
    "Avro": b"Obj\x01\x04\x14avro.codec\x08null\x16avro.schema\x02{}",
    "TFRecord": TFRECORD,
    "TFRecord file": gzip.compress(TFRECORD),
    "Hadoop's snappy": hadoop_block("snappy"),
    "or lz4": hadoop_block("lz4_raw"),
    "SequenceFile": b"SEQ\x06\x19org.apache.hadoop.io.Text",
    "tar archive": gzip.compress(tar_archive()),
    "pickle": pickle.dumps([1, 2, 3], 4),
    "Vowpal Wabbit": b"1 |user u7 |item i9 price:0.5\n-1 |user u8 |item i2 price:1\n",
    "is Vowpal Wabbit": b"1 2.0 'tag| a b:0.5\n0 | c d\n",
    "Vowpal Wabbit text": b"1 |f 3:0.5 7:1\n-1 |f 4:1\n",
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_format_that_is_not_read_is_named(tmp_path, name):
    with pytest.raises(UserError, match=rf"{name}.*data\.reader"):
        read_text(tmp_path, UNREAD[name], sparse="a")


@pytest.mark.parametrize("name", ["ORCID", "x^2", "SEQ", "Obj"])
def test_text_that_starts_like_a_binary_format_is_text(tmp_path, name):
    assert read_text(tmp_path, f"{name},y\n7,1\n9,0\n", sparse=name).rows == ROWS
