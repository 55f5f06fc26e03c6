"""The files and manifests of checkpoints and dumps, and finding one to start from."""

import os
from pathlib import Path

import numpy as np
import pytest

from ps_trainer.errors import DamageError, UserError
from ps_trainer.store.snapshot import (
    Manifest,
    fresh_folder,
    locate,
    read_arrays,
    read_chain,
    read_manifest,
    write_arrays,
    write_manifest,
)
from tests.store.commits import SPEC, Writer, hour, snapshot


def test_arrays_and_manifest_read_back_exactly(either):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {
        "ids": np.array([0, 2**53 + 1, 2**64 - 1], np.uint64),
        "strided": matrix[:, 1:3],
        "transposed": matrix.T,
        "scalar": np.array(7),
        "empty": np.zeros((0, 9), np.float16),
    }
    folder = fresh_folder("checkpoints", hour(3))
    info = write_arrays(either, folder, "a.safetensors", arrays, role="keys", shard=1, count=np.int64(3))
    manifest = Manifest(
        folder,
        hour(3),
        SPEC,
        snapshot(either, 2),
        (info,),
        2,
        state={"file": "\udcff.csv"},
        settings={"seed": 1},
    )
    assert read_manifest(either, write_manifest(either, manifest)) == manifest
    loaded = read_arrays(either, manifest, info)
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
        assert loaded[name].flags.writeable


def test_a_chain_is_read_full_one_first_and_its_parents_are_checked(local):
    first = snapshot(local, 1)
    last = snapshot(local, 3, snapshot(local, 2, first))
    assert [manifest.pass_ for manifest in read_chain(local, last)] == [hour(1), hour(2), hour(3)]
    local.write(f"{first.path}/manifest.json", local.read(f"{snapshot(local, 4).path}/manifest.json"))
    with pytest.raises(DamageError, match=f"{first.path}/manifest.json is damaged"):
        read_chain(local, last)


def test_a_newer_manifest_is_refused(local):
    ref = write_manifest(local, Manifest(fresh_folder("inference", hour(1)), hour(1), SPEC, version=99))
    with pytest.raises(UserError, match=r"manifest.json has format version 99.*upgrade"):
        read_manifest(local, ref)


def test_a_commit_syncs_files_then_names_then_the_record_and_no_more(local, monkeypatch):
    synced = []
    with Writer(local) as writer:
        writer.commit(1)
        monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
        folder = writer.commit(2).checkpoint.path
        writer.remove_unretained(checkpoints=1)
    names = [f"{folder}/dense.safetensors", f"{folder}/manifest.json", folder, "checkpoints", "donefile.txt"]
    assert synced == [local.path(name) for name in names]


def test_a_warm_start_names_an_output_or_one_of_its_checkpoints(either):
    with Writer(either) as writer:
        first, second = (writer.commit(number).checkpoint for number in (1, 2))
    for url, expected in [(either.url, second), (either.path(first.path) + "/", first)]:
        output, ref = locate(url, {})
        assert (output.url, ref) == (either.url, expected)


def test_a_checkpoint_can_be_named_after_its_donefile_was_lost(local):
    with Writer(local) as writer:
        writer.commit(1)
        ref = writer.commit(2, full=False).checkpoint
    donefile = Path(local.path("donefile.txt"))
    donefile.write_bytes(b"x" + donefile.read_bytes())
    assert locate(local.path(ref.path), {})[1] == ref
    donefile.unlink()
    assert locate(local.path(ref.path), {})[1] == ref


@pytest.mark.parametrize("name", ["typo", "checkpoints", "checkpoints/20240101-0009-0123456789ab", "dump"])
def test_a_wrong_warm_start_is_an_error(local, name):
    with Writer(local) as writer:
        dump = writer.commit(1, dump=True).dump
    with pytest.raises(UserError, match="warm_start: "):
        locate(local.path(dump.path if name == "dump" else name), {})
