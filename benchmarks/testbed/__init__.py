"""Real jobs to strike with faults, built from the tests' harness, hosts and S3 server."""

import os
import sys
from pathlib import Path

from ps_trainer.launch.rendezvous.cores import keep_libraries_single_threaded

_ROOT = str(Path(__file__).parents[2])
sys.path.append(_ROOT)

# The harness's fork server imports `tests` and torch before any job could set these.
os.environ["PYTHONPATH"] = os.pathsep.join([_ROOT, str(Path(__file__).parents[1])])
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
keep_libraries_single_threaded()
