"""A job's libraries start no threads of their own, since several workers share a host's cores."""

import os
import subprocess
import sys

import pytest

from ps_trainer.launch.rendezvous.cores import SINGLE_THREADED

MODEL = """
import numpy, threadpoolctl
from ps_trainer import UserError

threads = {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}
raise UserError(f"BLAS threads: {threads}")
"""
CONFIG = """
output: output
passes: {days: 20240101}
data: {path: data/%Y%m%d/%H, label: click, sparse: [user]}
model: {name: "model.py:Model"}
"""


@pytest.mark.parametrize(
    "arguments",
    [["-m", "ps_trainer", "train", "job.yaml"], ["-c", "import ps_trainer; ps_trainer.train('job.yaml')"]],
)
def test_numpy_has_one_thread_however_the_job_is_started(tmp_path, arguments):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "job.yaml").write_text(CONFIG)
    (tmp_path / "data").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in SINGLE_THREADED}
    command = [sys.executable, *arguments]
    job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert "BLAS threads: {1}" in job.stdout + job.stderr


def test_the_command_line_loads_no_numpy_before_a_command_has_limited_its_threads():
    code = "import sys, ps_trainer.cli.app; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
