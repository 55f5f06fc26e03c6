"""Real jobs in which a call never returns, or a host leaves."""

import time
from functools import partial

import psutil
import pytest

from tests.jobs import faults
from tests.launch.stage import free_port, placed
from tests.waiting import wait_until


def test_a_model_a_reader_and_a_store_that_hang_are_restarted_but_a_wait_for_data_is_not(site):
    site.settings |= {"cluster.stall_seconds": 1.5, "cluster.timeout_seconds": 4, "cluster.servers": 2}
    site.settings |= {"model.name": "lr", "passes.save_predictions": True}
    site.write_pass(3, 100, ready=False)
    site.write_days(1, 300, 200)
    model, reader = "ps_trainer.models.network:Network.learn", "ps_trainer.data.reader:Reader.batches"
    places = [(model, 2), (reader, 3), ("server.sparse:write_checkpoint_rows", 3)]
    hangs = [site.fault(target, nth, action=faults.hang) for target, nth in places]
    run = site.start(*hangs)
    wait_until(lambda: "waiting for" in run.console, "the job waits")
    before = site.status()["processes"]
    time.sleep(2.5)  # the thing tested: a wait beyond cluster.stall_seconds
    assert all(psutil.pid_exists(each["pid"]) for each in before)
    (site.partition(3) / "_SUCCESS").touch()
    console = run.wait()
    assert all(each.fired for each in hangs)
    assert "made no progress for 1.5 seconds (cluster.stall_seconds)" in console
    assert "in hang\n" in console and "in hang\n" in site.output.read("logs/server-0.log").decode()
    site.assert_each_row_trained_once()


def freeze_host(supervisor):
    """To the others it looks like a host that has dropped off the network: no call to it ever fails."""
    psutil.Process(supervisor).suspend()
    faults.freeze_process(supervisor)


@pytest.mark.parametrize(("strategy", "transport"), [("async", "zmq"), ("sync", None)])
def test_training_goes_on_without_a_lost_worker_host_and_with_a_new_one(site, strategy, transport):
    site.settings |= {"train.strategy": strategy, "cluster.timeout_seconds": 2, "model.name": "lr"}
    site.settings |= {"passes.save_predictions": True, "cluster.transport": transport}
    site.write_pass(0, 600)  # one split, so the host that is lost has all the work
    start = partial(site.launch, "train", site.write_config())
    address, fault = f"127.0.0.1:{free_port()}", site.fault(faults.STEP, 5, action=freeze_host)
    lead, lost, other = (start(*placed(rank, 3, address), patches=[fault]) for rank in range(3))
    wait_until(lambda: "waiting for" in lead.console, "the first pass is trained")
    assert fault.fired and "rank 1 on" in lead.console and "has stopped answering" in lead.console
    lost.process.kill()
    other.process.kill()
    site.write_pass(1, 300, 300)
    wait_until(lambda: "cluster.min_workers is 1" in (site.status()["activity"] or ""), "status tells why")

    newcomer = start(*placed(7, 3, address))
    wait_until(lambda: "20240101/2 " in lead.console, "the second pass is trained")
    assert [each["index"] for each in site.status()["processes"]] == [0, 6]
    for index in (2, 3):
        site.write_pass(index, 300, 300, 300)
    lead.wait()
    newcomer.wait()
    site.assert_each_row_trained_once()
