"""The real roles, started from a script, alone and by torchrun, beside a user's own server.py."""

import json
import signal
import sys

import psutil
import pytest

from ps_trainer import UserError, train
from tests.launch.stage import all_dead, free_port

SCRIPT = """
import json, os, sys
from ps_trainer import train
print("script began", flush=True)
try:
    status = train("job.yaml", {"model.name": "my_models:Tiny", "cluster.workers": 1})
except KeyboardInterrupt:
    sys.exit("interrupted")
open(f"status-{os.environ['RANK']}.json", "w").write(json.dumps(status))
"""
WRONG_MODULE = "raise SystemExit('the wrong module was imported')"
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
        (stage.folder / f"{name}.py").write_text(WRONG_MODULE)
    (stage.folder / "script.py").write_text(SCRIPT)
    (stage.folder / "my_models.py").write_text(MODEL)
    return stage


def test_a_script_without_a_main_guard_stops_on_ctrl_c_and_resumes_under_torchrun(project):
    project.write_data(["00"])
    script = project.start(sys.executable, "script.py")
    family = project.first_commit(script)
    connections = [each for member in family for each in member.net_connections()]
    assert not [each.laddr for each in connections if each.status == "LISTEN"]
    [supervisor] = psutil.Process(script.pid).children()
    assert supervisor.num_threads() == 1  # or forking it would not be safe
    script.send_signal(signal.SIGINT)
    assert project.outcome(script)[1].endswith("interrupted\n")
    assert project.status()["state"] == "stopped"
    assert all_dead([member.pid for member in family])

    project.write_data(["12"])
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    status, console = project.outcome(project.start(*torchrun, "--nproc-per-node=2", "script.py"))
    assert (status, console.count("script began")) == (0, 2)  # once on each rank
    returned = json.loads((project.folder / "status-0.json").read_text())
    assert (returned["state"], [each["rows"] for each in returned["passes"]]) == ("finished", [200, 200])


def test_as_a_module_the_command_imports_nothing_from_the_working_folder(stage):
    (stage.folder / "typer.py").write_text(WRONG_MODULE)
    status, console = stage.outcome(stage.start(sys.executable, "-m", "ps_trainer", "--help"))
    assert status == 0 and "train" in console


def test_a_mistake_found_in_the_job_is_raised_in_the_caller(stage):
    with pytest.raises(UserError, match="too few ranks"):
        train(
            stage.config,
            {"cluster.rank": 0, "cluster.world_size": 1, "cluster.address": f"127.0.0.1:{free_port()}"},
        )
