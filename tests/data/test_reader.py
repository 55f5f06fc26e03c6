"""Reading a split from a position, and going on after a pause."""

import gzip
import os
from itertools import islice

import pytest

from ps_trainer.data.features.transforms import Features
from ps_trainer.data.files import list_files
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.errors import UserError
from ps_trainer.wire.messages import Assignment
from tests.data.reading import as_lists, settings
from worker.chunks import read_chunks

CONTENT = "y,a\n" + "".join(f"{2 if row % 97 == 0 else row % 2},{row}\n" for row in range(2000))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)


@pytest.fixture
def parsed(monkeypatch):
    """The number of rows in each block that was parsed."""
    sizes, read = [], Features.read
    monkeypatch.setattr(
        Features, "read", lambda self, block, *most: sizes.append(len(block.rows)) or read(self, block, *most)
    )
    return sizes


def open_split(path, content=CONTENT, **keys):
    path.write_bytes(gzip.compress(content.encode()))
    data = settings(sparse="a", **keys)
    (split,) = cut(list_files(str(path), data), data)
    return Reader(data, batch_size=50), split


def plainly(batches):
    return [(as_lists(batch.rows), *batch[1:]) for batch in batches]


@pytest.mark.parametrize("rewind", [0, 3])
@pytest.mark.parametrize("keys", [{}, {"shuffle": True, "negative_rate": 0.5}])
def test_any_position_gives_the_batches_of_a_read_from_the_start(tmp_path, keys, rewind):
    reader, split = open_split(tmp_path / "part", **keys)
    whole = plainly(reader.batches(split))
    for position in 5, 7, 8, 7, 20, 2, 0, len(whole) - 1, len(whole) - 2:
        assert plainly(islice(reader.batches(split, position, rewind=rewind), 4)) == whole[position:][:4]


def test_a_split_that_ends_before_its_position_is_an_error(tmp_path):
    reader, split = open_split(tmp_path / "part")
    with pytest.raises(UserError, match="part: has fewer rows than when it was first read"):
        list(reader.batches(split, len(list(reader.batches(split)))))


def test_a_worker_that_pauses_often_parses_each_row_once(tmp_path, parsed):
    reader, split = open_split(tmp_path / "part")
    expected, trained = [row for batch in reader.batches(split) for row in as_lists(batch.rows)], []
    parsed.clear()
    for position in range(0, 40, 2):
        chunks = read_chunks(reader, [Assignment(0, split, position)], lambda _: 2, limit=None)
        first, *_read_ahead = islice(chunks, 3)
        trained += as_lists(first.rows)
        chunks.close()
    assert trained == expected and sum(parsed) == 2000


def test_a_paused_split_is_not_taken_for_another(tmp_path):
    reader, split = open_split(tmp_path / "part")
    _, other = open_split(tmp_path / "other", "y,a\n" + "1,7\n" * 100)
    list(islice(reader.batches(split, rewind=3), 2))
    assert [batch.rows.ids.tolist() for batch in reader.batches(other, 1, rewind=3)] == [[7] * 50]


def test_a_split_that_failed_fails_again_instead_of_ending_early(tmp_path):
    reader, split = open_split(tmp_path / "part", CONTENT * 30, command=["sh", "-c", "zcat; exit 3"])
    for position in 0, 10_000:
        with pytest.raises(UserError, match="exit status 3"):
            list(reader.batches(split, position, rewind=3))


@pytest.mark.parametrize("by_closing", [True, False])
def test_the_command_of_a_paused_split_ends_when_the_split_is_given_up(tmp_path, by_closing):
    command = ["sh", "-c", 'echo $$ >> "$0"; echo y,a; exec yes 1,5', str(tmp_path / "pids")]
    reader, split = open_split(tmp_path / "part", command=command)
    next(reader.batches(split, rewind=3))
    process = int((tmp_path / "pids").read_text())
    os.kill(process, 0)
    if by_closing:
        reader.close()
    else:
        next(reader.batches(split))
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)
