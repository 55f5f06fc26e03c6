"""Whole jobs with weights in 16 bits, and with tables beyond their memory."""

import signal

import numpy as np
import pytest

from ps_trainer import Predictor
from ps_trainer.errors import UserError
from tests.jobs import faults
from tests.jobs.harness import assert_identical

SPILL = "ps_trainer.table.spill.table:SpillingTable.spill"


def prepare(site, **settings):
    """About 5,000 keys of 580 bytes."""
    site.settings |= {"model.name": "fm", "embedding.dim": 128, "train.batch_size": 128, **settings}
    site.write_days(1, 1000, 900, users=8000)
    (site.folder / "spill").mkdir()
    return site


def test_under_sync_a_table_on_disk_has_the_bits_of_one_in_memory_even_after_a_kill(sites):
    plain, spilled = (prepare(sites(), **{"train.strategy": "sync"}) for _ in range(2))
    spilled.settings |= {"embedding.memory_mb": 1, "embedding.spill_path": "spill", "cluster.threads": 1}
    plain.train()
    spilled.train(spilled.fault(SPILL, 30, after=True), expect=-signal.SIGKILL)
    assert spilled.records and not list((spilled.folder / "spill").iterdir())
    spilled.train()
    assert_identical(plain.state(), spilled.state())
    assert spilled.passes("keys") == plain.passes("keys")

    rows, on_disk = plain.columns(0), Predictor(spilled.output.url, spill_path=spilled.folder / "spill")
    assert on_disk.predict(rows).tobytes() == Predictor(plain.output.url).predict(rows).tobytes()
    (spilled.folder / "spill").rmdir()
    spilled.command("rollback", "output", "--to", "20240101/3")
    with pytest.raises(UserError, match="spill_path: cannot make a file in"):
        Predictor(spilled.output.url, spill_path=spilled.folder / "spill")
    assert "embedding.spill_path: cannot make a file in" in spilled.train(expect=2)


@pytest.mark.parametrize("strategy", ["async", "geo"])
def test_no_push_is_lost_when_its_keys_move_to_the_disk_after_its_pull(site, strategy):
    prepare(site, **{"train.strategy": strategy, "embedding.dtype": "float16", "cluster.servers": 2})
    site.settings |= {"embedding.memory_mb": 1, "embedding.spill_path": "spill"}
    site.train(faults.Meanwhile(SPILL, 3, lambda: None))
    site.assert_each_row_trained_once()


def test_float16_resumes_to_the_bit_and_the_type_may_change_between_runs(sites):
    whole, resumed = sites(), sites()
    for site in (whole, resumed):
        site.settings |= {"train.strategy": "sync", "embedding.dtype": "float16"}
        site.write_days(1, 200, 100)
    whole.train()
    resumed.train_until(faults.APPLY, 7)
    resumed.train()
    assert_identical(whole.state(), resumed.state())
    for days, dtype in ((2, "float32"), (3, "float16")):
        before = resumed.state()["item/weights"]
        resumed.settings |= {"embedding.dtype": dtype, "embedding.optimizer.lr": 1e-3}
        resumed.write_days(days, 20)
        resumed.train()
        after = resumed.state()["item/weights"]
        assert after.dtype == dtype
        assert 0 < np.abs(after - before).max() < 0.02
    resumed.command("export", "output", "--feature", "item", "--out", "item.csv")
    resumed.assert_each_row_trained_once()
