import subprocess
import sys
from pathlib import Path


def test_a_short_chaos_run_stays_exact():
    script = Path(__file__).parents[2] / "benchmarks/chaos.py"
    done = subprocess.run(
        [sys.executable, script, "--faults=4", "--setups=local", "--strategies=async"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "async: exact over" in done.stdout
