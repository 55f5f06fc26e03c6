"""`verify` finds all damage to what is retained, and takes nothing else for damage."""

from pathlib import Path

import pytest

from ps_trainer.store import verify as verify_module
from ps_trainer.store.verify import verify
from tests.store.commits import Writer, contents, snapshot


@pytest.fixture
def trained(local):
    with Writer(local) as writer:
        for number in range(1, 8):
            writer.commit(number, full=number in (1, 3, 7), dump=True)
            writer.remove_unretained()
    return local


def test_leftovers_and_a_torn_line_are_no_damage(trained, tmp_path):
    trained.remove(f"{snapshot(trained, 8).path}/dense.safetensors")
    trained.write("donefile.txt", trained.read("donefile.txt") + b"20240101\t0\t/to")
    before = contents(tmp_path)
    found = verify(trained)
    assert (found.records, found.checkpoints, found.dumps, found.files, found.damage) == (7, 5, 5, 20, [])
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, data: path.write_bytes(data[:-1] + bytes([data[-1] ^ 1])),
        lambda path, data: path.write_bytes(data[:-1]),
        lambda path, data: path.unlink(),
    ],
    ids=["one bit", "cut short", "removed"],
)
def test_damage_to_any_retained_file_is_found_and_named(trained, spoil):
    paths = sorted(Path(trained.url).glob("*/2024*/*"))
    assert len(paths) == 20
    for path in paths:
        data = path.read_bytes()
        spoil(path, data)
        [message] = verify(trained).damage
        assert message.startswith(str(path))
        path.write_bytes(data)


def test_a_missing_ancestor_is_damage(trained):
    base = f"inference/{trained.list('inference')[0]}"
    trained.remove(base)
    assert verify(trained).damage == [f"{trained.path(base)}/manifest.json is missing"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data.replace(b'"sequence":3', b'"sequence":8'), "record 3 is lost"),
        (lambda data: data.replace(b'"sequence":7', b'"sequence":8'), "last line"),
        (lambda data: b"", "holds no record"),
    ],
)
def test_damage_to_the_donefile_is_found(trained, spoil, message):
    trained.write("donefile.txt", spoil(trained.read("donefile.txt")))
    assert message in verify(trained).damage[0]


def test_what_a_running_job_removes_meanwhile_is_no_damage(trained, monkeypatch):
    check = verify_module._check

    def let_the_job_go_on(*arguments):
        monkeypatch.setattr(verify_module, "_check", check)
        with Writer(trained) as writer:
            for number in (8, 9):
                writer.commit(number, dump=True)
                writer.remove_unretained()
        return check(*arguments)

    monkeypatch.setattr(verify_module, "_check", let_the_job_go_on)
    assert verify(trained).damage == []
    assert len(trained.list("checkpoints")) == 3
