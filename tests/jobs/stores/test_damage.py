"""Damage to what a job has stored, and readers beside a job that removes what they read."""

import errno
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from passes.commit import checker
from ps_trainer import DamageError, Predictor
from ps_trainer.store import snapshot
from ps_trainer.store.verify import verify
from tests.jobs import faults
from tests.jobs.faults import Meanwhile

WAIT = "passes.inputs.partitions:Partitions.wait"


def flip(site, ref):
    """Flips a bit in the full checkpoint or base dump that a snapshot builds on."""
    full = snapshot.read_chain(site.output, ref)[0].folder
    path = next(Path(site.output.path(full)).glob("keys-*"))
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_waiting_job_replaces_a_damaged_checkpoint_and_dump_while_it_holds_the_weights(site, monkeypatch):
    monkeypatch.setattr(checker, "IDLE_SECONDS", 0.05)
    site.write_pass(2, 100, ready=False)
    site.write_days(1, 100)

    def damage():
        flip(site, site.records[-1].checkpoint)
        flip(site, site.records[-1].dump)

    def stop_once_repaired(original, *args):
        original(*args)
        last = site.records[-1] if site.records else None
        if last and last.reason and not (last.checkpoint.parent or last.dump.parent):
            faults.stopping.set()

    console = site.train(
        Meanwhile(WAIT, 3, damage),
        lambda: faults.wrap("passes.commit.committer:Committer.repair", stop_once_repaired),
        expect=143,
    )
    assert console.count("is damaged: its checksum") == 2
    assert verify(site.output).damage == []
    assert Predictor(site.output.url).dump == "20240101/2"
    (site.partition(2) / "_SUCCESS").touch()
    assert "fallback" not in site.train()
    site.assert_each_row_trained_once()


def test_a_job_does_not_end_on_a_damaged_chain(site, monkeypatch):
    monkeypatch.setattr(checker.Checker, "_keep_checking", lambda self: None)
    site.write_days(1, 100)
    site.train(Meanwhile(WAIT, 2, lambda: flip(site, site.records[-1].checkpoint)))
    assert verify(site.output).damage == []
    site.assert_each_row_trained_once()


def test_a_file_that_can_never_be_read_while_the_store_answers_counts_as_damaged(site, monkeypatch):
    monkeypatch.setattr(checker, "READ_PAUSES", (0, 0))
    site.write_pass(0, 2000)
    site.write_days(1, 20)
    bad_sectors = []

    def fail(original, disk, name, *args):
        if any(name.startswith(f"{folder}/keys-") for folder in bad_sectors):
            raise OSError(errno.EIO, "Input/output error")
        return original(disk, name, *args)

    console = site.train(
        Meanwhile(WAIT, 4, lambda: bad_sectors.append(site.records[-1].checkpoint.path)),
        lambda: faults.wrap("ps_trainer.store.backends.disk:Disk.read", fail),
        lambda: faults.wrap("ps_trainer.store.backends.disk:Disk.open", fail),
    )
    assert "is damaged: reading it keeps failing" in console
    assert not site.records[-1].checkpoint.parent
    site.assert_each_row_trained_once()


def test_damage_to_a_whole_chain_between_two_runs_falls_back_to_the_chain_before(site):
    site.settings |= {"passes.full_checkpoint_every": 4, "retention.checkpoints": 2}
    site.write_pass(0, 2000)
    site.write_days(2, 20)
    site.train()
    assert len(snapshot.read_chain(site.output, site.records[-1].checkpoint)) == 4
    flip(site, site.records[-1].checkpoint)
    assert "going back to the checkpoint of 20240101/4" in site.train()
    site.assert_each_row_trained_once()


def test_a_damaged_dump_is_published_again_by_the_next_train_as_its_errors_say(site):
    site.write_days(1, 100)
    site.train()
    scores = Predictor(site.output.url).predict(site.columns(0))
    flip(site, site.records[-1].dump)
    with pytest.raises(DamageError, match="next `ps-trainer train`"):
        Predictor(site.output.url)
    assert "next `ps-trainer train`" in site.command("verify", "output", expect=1)
    assert "wrote a base dump of pass 20240101/4" in site.train()
    assert Predictor(site.output.url).predict(site.columns(0)).tolist() == scores.tolist()
    site.command("verify", "output")
    site.assert_each_row_trained_once()


@pytest.mark.parametrize("reader", ["export", "predict", "check", "warm start"])
def test_a_reader_survives_the_removal_of_what_it_reads(sites, reader):
    site, other = sites(), sites()
    site.settings |= {
        "retention": {"checkpoints": 1, "dumps": 1, "days": 0},
        "passes.full_checkpoint_every": 1,
    }
    site.write_days(1, 50)
    site.train()
    old, aside = site.folder / "old", site.folder / "new"
    Path(site.output.url).rename(old)
    shutil.copytree(old, site.output.url)
    site.write_days(2, 50)
    site.train()
    Path(site.output.url).rename(aside)
    old.rename(site.output.url)

    def let_the_job_commit():
        Path(site.output.url).rename(old)
        aside.rename(site.output.url)

    commits = Meanwhile("ps_trainer.store.snapshot:_read_checked", 2, let_the_job_commit)
    if reader == "export":
        site.command("export", "output", "--feature", "item", "--out", "out.parquet", patches=[commits])
        assert sum(pq.read_table(site.folder / "out.parquet")["shows"].to_pylist()) == 400
    elif reader == "predict":
        arguments = ["predict", "output", site.partition(0), "--out", "out.csv"]
        assert "dump of 20240102/4" in site.command(*arguments, patches=[commits])
    elif reader == "check":
        assert "after pass 20240102/4" in site.command("check", site.write_config(), patches=[commits])
    else:
        other.settings["warm_start"] = site.output.url
        other.write_days(1, 10)
        assert "checkpoints/20240102-0004" in other.train(commits)
    assert commits.fired


def test_a_job_runs_in_a_folder_that_refuses_to_append_and_to_rename(site):
    """As Mountpoint for S3 does."""
    site.settings |= {"passes.save_predictions": True, "monitor.tensorboard": True}
    site.write_days(1, 50)
    root, refusals = site.output.url, []

    def refuse_append(original, path, mode="r", *args, **kwargs):
        if str(path).startswith(root) and ("a" in mode or "+" in mode):
            refusals.append(path)
            raise OSError(errno.EPERM, "Operation not permitted")
        return original(path, mode, *args, **kwargs)

    def refuse_rename(original, *_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def mount():
        for target in ("builtins:open", "io:open"):
            faults.wrap(target, refuse_append)
        faults.wrap("ps_trainer.store.backends.disk:os.replace", refuse_rename)

    site.train(mount)
    Path(root, "records/0000000005.txt").touch()  # as a crash may leave it
    site.write_days(2, 50)
    assert "cannot be written" not in site.train(mount)
    assert refusals and len(site.output.read("donefile.txt").splitlines()) == 8
    site.assert_each_row_trained_once()
    assert Predictor(root).dump == "20240102/4"
