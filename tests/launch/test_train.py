"""The real roles, started from a script, as a module and by torchrun, beside a user's own server.py."""

import json
import signal
import sys

import psutil
import pytest

from ps_trainer import UserError, train
from tests.launch.stage import all_dead, free_port

SCRIPT = """
import json, sys
from ps_trainer import train
print("started", flush=True)
try:
    status = train("job.yaml", {"model.name": "my_models:Tiny", "cluster.workers": 1})
except KeyboardInterrupt:
    sys.exit("interrupted")
open("status.json", "w").write(json.dumps(status))
"""
MODEL = """
import torch

class Tiny(torch.nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.layer = torch.nn.Linear(schema.sparse_dims["user"], 1)

    def forward(self, batch):
        return self.layer(batch.sparse["user"]).squeeze(1)
"""


@pytest.fixture
def project(stage):
    for name in ("server", "worker", "passes"):
        (stage.folder / f"{name}.py").write_text("raise SystemExit('the wrong module was imported')")
    (stage.folder / "script.py").write_text(SCRIPT)
    (stage.folder / "my_models.py").write_text(MODEL)
    return stage


def test_a_script_without_a_main_guard_stops_on_ctrl_c_and_resumes(project):
    project.write_data(["00"])
    script = project.start(sys.executable, "script.py")
    family = project.first_commit(script)
    script.send_signal(signal.SIGINT)
    assert project.outcome(script)[1].endswith("interrupted\n")
    assert project.status()["state"] == "stopped"
    assert all_dead([member.pid for member in family])

    project.write_data(["12"])
    status, console = project.outcome(project.start(sys.executable, "script.py"))
    assert (status, console.count("started\n")) == (0, 1)
    returned = json.loads((project.folder / "status.json").read_text())
    assert (returned["state"], [each["rows"] for each in returned["passes"]]) == ("finished", [200, 200])


def test_a_local_cluster_listens_on_loopback_only_and_records_why_it_failed(project):
    project.write_data(["00"])
    job = project.start(sys.executable, "-m", "ps_trainer", "train", "job.yaml", "cluster.max_restarts=0")
    family = project.first_commit(job)
    connections = [each for member in family for each in member.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
    assert psutil.Process(job.pid).num_threads() == 1  # or forking it would not be safe
    family[-1].kill()
    status, console = project.outcome(job)
    assert status == 1 and f"(pid {family[-1].pid} on " in console
    assert project.status()["state"] == "failed"


def test_torchrun_trains(project):
    project.write_data()
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    job = project.start(*torchrun, "--nproc-per-node=2", "-m", "ps_trainer", "train", "job.yaml")
    assert project.outcome(job)[0] == 0
    assert [each["rows"] for each in project.status()["passes"]] == [200, 200]


def test_a_mistake_found_in_the_job_is_raised_in_the_caller(stage):
    with pytest.raises(UserError, match="too few ranks"):
        train(
            stage.config,
            {"cluster.rank": 0, "cluster.world_size": 1, "cluster.address": f"127.0.0.1:{free_port()}"},
        )
