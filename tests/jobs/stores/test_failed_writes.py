"""A write that fails costs no room, and no file that was there before."""

import errno
import gc
import os
import shutil

import pytest

from ps_trainer.errors import Failure
from ps_trainer.store.backends import remote
from ps_trainer.store.folders import list_folders
from ps_trainer.store.output import Output
from tests.jobs import faults

CREATE = "ps_trainer.store.backends.disk:Disk.create"


def test_a_save_that_fills_the_disk_leaves_nothing_and_nor_does_a_crash_at_the_next_start(site):
    site.write_days(1, 50)
    site.train()
    site.write_days(2, 50)
    before, seen = list_folders(site.output), []
    crashed = site.folder / "output/checkpoints/20240102-0001-0123456789ab"
    shutil.copytree(site.folder / "output" / before[0], crashed)

    def full_disk(original, disk, name, *args, **options):
        if name.startswith("checkpoints/") and name.endswith("manifest.json"):
            seen.append(crashed.exists())
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(disk, name, *args, **options)

    assert "No space left on device" in site.train(lambda: faults.wrap(CREATE, full_disk), expect=1)
    assert seen == [False]
    assert list_folders(site.output) == before
    site.train()
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("store", ["s3", "azure", "hdfs"])
def test_an_upload_that_fails_leaves_the_old_object(request, store, monkeypatch):
    place, copies = request.getfixturevalue(store), []
    output = Output(place.url, place.options)
    output.write("scores.csv", b"old")

    def copy_half(source, target, *_):
        copies.append(target.write(source.read(500)))
        raise OSError(errno.EINVAL, "the upload broke off")

    monkeypatch.setattr(remote, "_ONE_REQUEST_BYTES", 100)
    with monkeypatch.context() as patch:
        patch.setattr(remote.shutil, "copyfileobj", copy_half)
        with pytest.raises(Failure, match="broke off"), output.open_write("scores.csv") as file:
            file.write(os.urandom(1000))
    gc.collect()
    assert copies
    assert (output.list(), output.read("scores.csv")) == (["scores.csv"], b"old")
    for content in (os.urandom(1000), b"small"):
        with output.open_write("scores.csv") as file:
            file.write(content)
        assert output.read("scores.csv") == content
    output.remove("scores.csv")
