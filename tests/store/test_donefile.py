"""The donefile's format, and what is read from it after crashes and damage."""

import json
import shutil
from pathlib import Path

import pytest
import xxhash

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.store.donefile import Donefile, Record, Ref
from ps_trainer.store.donefile import cache as record_cache
from ps_trainer.store.output import Output
from ps_trainer.store.record import Skip
from ps_trainer.store.snapshot import read_chain
from tests.store.commits import Writer, contents, hour, lines, snapshot


def last_fields(output):
    return output.read("donefile.txt").decode().splitlines()[-1].split("\t")


def sequences(donefile):
    return [record.sequence for record in donefile.newest_first()][::-1]


def flipped(line):
    return line.replace(b'"pass"', b'"pasS"', 1)


def test_reading_an_absent_output_finds_no_record_and_creates_nothing(local, tmp_path):
    assert Donefile(local).last == Record()
    assert contents(tmp_path) == {}


def test_a_record_reads_back_as_it_was_written(either):
    refs = [
        Ref(f"checkpoints/{n}", f"{n:016}", hour(n), "checkpoints/0" if n % 2 else None) for n in range(4)
    ]
    skips = (Skip(1, 2, "tab\there", 0.5),)
    record = Record(1, "rollback", "20240101", hour(3), 77, *refs, skips, 0.25, 2, "two\nlines, 日本")
    with Writer(either) as writer:
        assert writer.donefile.append(record, writer.lease) == record
    assert Donefile(either).last == record
    assert either.read("donefile.txt").count(b"\n") == 1


def test_records_that_a_follower_has_forgotten_are_read_again(local):
    written = lines(1000)
    local.write("donefile.txt", written[0])
    follower = Donefile(local)
    for stop in range(100, 1001, 100):
        local.write("donefile.txt", b"".join(written[:stop]))
        assert follower.refresh()
        assert follower.last.sequence == stop
    assert sequences(follower) == list(range(1, 1001))


def test_the_first_five_fields_serve_a_paddlerec_script(local):
    with Writer(local) as writer:
        checkpoint = writer.commit(2).checkpoint
        writer.append(through=hour(5), base_key=1700000000)
    *body, stated = fields = last_fields(local)
    assert fields[:5] == ["20240101", "1700000000", f"{local.url}/{checkpoint.path}", "2", "5"]
    assert Path(fields[2], "manifest.json").is_file()
    details = json.loads(fields[5])
    assert (details["version"], details["sequence"], details["kind"]) == (3, 2, "pass")
    assert details["checkpoint"]["path"] == checkpoint.path
    assert (len(fields), stated) == (7, xxhash.xxh3_64_hexdigest("\t".join(body).encode()))


def test_yesterdays_checkpoint_counts_as_pass_zero_of_today(local):
    with Writer(local) as writer:
        writer.append(day="20240101", through=hour(1))
        assert last_fields(local)[2:5] == ["", "0", "1"]
        writer.commit(24)
        writer.append(kind="provisional", day="20240102", provisional=snapshot(local, 25))
        assert last_fields(local)[3:5] == ["0", "0"]
        writer.append(kind="pass", through=hour(25), provisional=None)
        assert last_fields(local)[3:5] == ["0", "1"]


@pytest.mark.parametrize("name", ["moved", "tab\tnew\nline", "a[1]*::b", "not utf-8 \udcff"])
def test_a_moved_output_reads_its_own_files_and_goes_on(local, tmp_path, name):
    with Writer(local) as writer:
        writer.commit(1)
    moved = Output(shutil.move(local.url, tmp_path / name))
    with Writer(moved) as writer:
        writer.commit(2, full=False)
    assert [m.pass_ for m in read_chain(moved, Donefile(moved).last.checkpoint)] == [hour(1), hour(2)]
    assert [line.count(b"\t") for line in moved.read("donefile.txt").splitlines()] == [6, 6]


@pytest.mark.parametrize("commits", [1, 2])
def test_a_line_torn_at_any_byte_is_not_a_commit_unless_only_its_newline_is_missing(local, commits):
    with Writer(local) as writer:
        for number in range(1, commits + 1):
            writer.commit(number)
    whole = local.read("donefile.txt")
    for length in range(whole.rfind(b"\n", 0, -1) + 1, len(whole)):
        Path(local.path("donefile.txt")).write_bytes(whole[:length])
        donefile = Donefile(local)
        assert donefile.last.sequence == (commits if length == len(whole) - 1 else commits - 1)
        assert donefile.flaw is None


@pytest.mark.parametrize(("cut", "before"), [(1, 2), (2, 1), (40, 1), (-5, 1)])
def test_a_torn_line_stays_and_reads_the_same_after_the_next_append(local, cut, before):
    first, second = lines(2)
    torn = first + second[:-cut]
    local.write("donefile.txt", torn)
    follower = Donefile(local)
    with Writer(local) as writer:
        assert writer.donefile.last.sequence == follower.last.sequence == before
        writer.commit(3)
    assert local.read("donefile.txt").startswith(torn + b"\n20240101\t")
    assert follower.refresh()
    assert sequences(follower) == sequences(Donefile(local)) == list(range(1, before + 2))


def test_a_follower_sees_each_record_once_however_the_bytes_arrive(local):
    one, two, three = lines(3)
    data = one + two[:30] + b"\n" + two[:9] + b"\n" + two + three
    local.write("donefile.txt", b"")
    follower, seen = Donefile(local), []
    with open(local.path("donefile.txt"), "ab", buffering=0) as file:
        for byte in data:
            file.write(bytes([byte]))
            if follower.refresh():
                seen.append(follower.last.sequence)
    assert seen == [1, 2, 3]


ONE, TWO, THREE, FOUR = lines(4)


@pytest.mark.parametrize(
    "data",
    [ONE + b"noise\n" + TWO, ONE + TWO + THREE[:50] + b"\n" + THREE[:9], ONE + TWO + b"\0" * 99],
    ids=["between consecutive records", "torn twice", "zeros after a power cut"],
)
def test_a_bad_line_that_hides_no_record_is_ignored(local, data):
    local.write("donefile.txt", data)
    assert sequences(Donefile(local)) == [1, 2]


def test_a_damaged_last_line_is_ignored_loudly(local, caplog):
    local.write("donefile.txt", ONE + flipped(TWO))
    assert Donefile(local).last.sequence == 1
    assert "last line" in caplog.text


@pytest.mark.parametrize(
    ("data", "lost"),
    [
        (ONE + flipped(TWO) + THREE, 2),
        (ONE + TWO + FOUR, 3),
        (TWO + THREE, 1),
        (ONE + TWO + TWO, 3),
        (ONE + flipped(TWO) + flipped(THREE), 2),
        (ONE + TWO[:-1] + THREE, 2),
        (flipped(ONE) + flipped(TWO), 1),
    ],
    ids=["changed", "removed", "first removed", "repeated", "last two", "fused", "all"],
)
def test_a_lost_record_is_an_error_and_never_a_fresh_start(local, tmp_path, data, lost):
    local.write("donefile.txt", data)
    before = contents(tmp_path)
    with pytest.raises(DamageError, match=f"donefile.txt: record {lost} is lost"), Writer(local):
        pass
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "data",
    [
        b"20190720\t1563600000\t/output/20190720/1\t1\t0",
        b"20190720\t1563600000\thdfs:/a/20190720/1\t1\t0\n20190720\t1563600000\thdfs:/a/20190720/2\t2\t0\n",
        b'{"id": "1563600000", "key": "1563600000", "input": "/output/20190720/base/000"}\n',
        b"20190720\t3\t/models/3\n",
    ],
)
def test_another_trainers_donefile_is_refused_and_nothing_is_written(either, data):
    either.write("donefile.txt", data)
    with pytest.raises(UserError, match="not written by ps-trainer"), Writer(either):
        pass
    assert (either.list(), either.read("donefile.txt")) == (["donefile.txt"], data)


def test_a_newer_format_is_refused_even_as_the_last_line(either):
    either.write("donefile.txt", ONE + b'20240101\t0\t\t0\t2\t{"version":99,"new":1}\tother checksum\n')
    with pytest.raises(UserError, match=r"format version 99.*upgrade"):
        Donefile(either)


def test_a_donefile_that_vanishes_under_a_writer_stops_it(local):
    with Writer(local) as writer:
        writer.commit(1)
        local.remove("donefile.txt")
        with pytest.raises(DamageError, match="removed or emptied"):
            writer.commit(2)


def test_a_writer_that_has_not_seen_the_last_record_cannot_append(either):
    behind = Donefile(either)
    with Writer(either) as writer:
        committed = writer.commit(1)
        with pytest.raises(Failure, match="another writer"):
            behind.append(Record(day="20240101"), writer.lease)
    assert list(Donefile(either).newest_first()) == [committed]


def test_checkpoints_that_a_rollback_undid_are_passed_over(local):
    with Writer(local) as writer:
        one, two, _, _ = (writer.commit(number).checkpoint for number in (1, 2, 3, 4))
        writer.append(kind="rollback", checkpoint=two, through=two.pass_)
        six = writer.commit(6).checkpoint
        assert list(writer.donefile.checkpoints()) == [six, two, one]
        writer.append(kind="rollback", checkpoint=None, through=None)
        seven = writer.commit(7).checkpoint
        assert list(writer.donefile.checkpoints()) == [seven]


def test_opening_many_records_parses_only_the_last(either, monkeypatch):
    either.write("donefile.txt", b"".join(lines(3000)))
    parsed, parse = [], record_cache.parse_line
    monkeypatch.setattr(record_cache, "parse_line", lambda line: parsed.append(line) or parse(line))
    assert Donefile(either).last.through == hour(3000)
    assert len(parsed) == 1


def test_a_store_keeps_each_record_as_an_object_and_mirrors_them(remote):
    with Writer(remote) as writer:
        for number in (1, 2):
            writer.commit(number)
    assert remote.list("records") == ["0000000001.txt", "0000000002.txt"]
    assert remote.read("donefile.txt") == b"".join(
        remote.read(f"records/{n}") for n in remote.list("records")
    )


@pytest.mark.parametrize(
    "spoil",
    [lambda data: b"", lambda data: data[: data.index(b"\n") + 1], flipped],
    ids=["emptied", "behind", "damaged"],
)
def test_a_spoilt_mirror_loses_nothing_and_is_mended_by_the_next_writer(remote, spoil):
    with Writer(remote) as writer:
        for number in (1, 2, 3):
            writer.commit(number)
    mirror = remote.read("donefile.txt")
    remote.write("donefile.txt", spoil(mirror))
    assert sequences(Donefile(remote)) == [1, 2, 3]
    with Writer(remote):
        assert remote.read("donefile.txt") == mirror


@pytest.mark.parametrize("mirror", [b"", ONE])
def test_a_gap_among_a_stores_records_is_an_error(remote, mirror):
    remote.write("donefile.txt", mirror)
    remote.write("records/0000000001.txt", ONE)
    remote.write("records/0000000003.txt", THREE)
    with pytest.raises(DamageError, match="record 2 is lost"):
        Donefile(remote)


def test_an_output_copied_into_a_store_goes_on(local, remote):
    with Writer(local) as writer:
        writer.commit(1)
    for path in Path(local.url).rglob("*.*"):
        remote.write(str(path.relative_to(local.url)), path.read_bytes())
    with Writer(remote) as writer:
        writer.commit(2, full=False)
    assert len(read_chain(remote, Donefile(remote).last.checkpoint)) == 2
