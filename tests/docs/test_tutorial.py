"""Runs the tutorial as it stands in its page.

In the output that the page shows, `...` stands for any text. A figure with decimals may be a little off.
"""

import csv
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]
# A fenced block, with the line of text before it.
BLOCK = re.compile(r"([^\n]*)\n\n```(\w+)\n(.*?)```", re.DOTALL)
# A command goes on over the lines that are open within its single quotes.
COMMAND = re.compile(r"^\$ ((?:[^'\n]|'[^']*')*)\n", re.MULTILINE)
FIGURE = r"\d+\.\d+"
TOLERANCE = 0.05


def assert_prints(shown, printed):
    parts = re.split(rf"({FIGURE}|\.\.\.\n?)", shown)
    pattern = "".join(
        ".*?" if part.startswith("...") else f"({FIGURE})" if re.fullmatch(FIGURE, part) else re.escape(part)
        for part in parts
    )
    match = re.fullmatch(pattern, printed.rstrip("\n") + "\n" * bool(printed), re.DOTALL)
    assert match, f"the page shows\n{shown}\nbut the command prints\n{printed}"
    figures = [float(each) for each in re.findall(FIGURE, shown)]
    assert [float(each) for each in match.groups()] == pytest.approx(figures, abs=TOLERANCE)


@contextmanager
def serving(command, shell):
    """Yields the server's log once it has a model."""
    log = shell["cwd"] / "serve.log"
    with log.open("w") as file, subprocess.Popen(f"exec {command}", stdout=file, **shell) as server:
        try:
            wait_until(lambda: "serving" in log.read_text() or server.poll() is not None)
            yield log.read_text()
        finally:
            server.terminate()
    assert server.returncode == 128 + signal.SIGTERM


def follow(page, folder):
    """Saves the page's files and runs its commands. Returns what each printed, by its first two words."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
    shell = {"shell": True, "cwd": folder, "env": environment, "stderr": subprocess.STDOUT, "text": True}
    results = {}
    with ExitStack() as servers:
        for introduction, language, block in BLOCK.findall(page):
            if language != "console":
                (folder / re.findall(r"`(\w+\.\w+)`", introduction)[-1]).write_text(block)
                continue
            _, *steps = COMMAND.split(block)
            for command, shown in zip(steps[::2], steps[1::2], strict=True):
                if command.endswith("&"):
                    printed = servers.enter_context(serving(command.removesuffix("&"), shell))
                else:
                    done = subprocess.run(command, stdout=subprocess.PIPE, **shell)
                    assert done.returncode == 0, f"{command}\n{done.stdout}"
                    printed = done.stdout
                assert_prints(shown, printed)
                results[" ".join(command.split()[:2])] = printed
    return results


def test_the_tutorial_leads_from_a_log_to_a_served_ranker(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    page = (ROOT / "docs/tutorial.md").read_text("utf-8").replace("8000", str(port))

    printed = follow(page, tmp_path)

    assert "arr_delay" not in printed["ps-trainer check"]  # the page says that this leak gets no warning
    auc = float(re.search(r"^auc +(\S+)", printed["ps-trainer evaluate"], re.MULTILINE)[1])
    assert 0.6 < auc < 0.8  # it has learned, and not from a leak
    with open(tmp_path / "scores.csv") as scores, open(tmp_path / "next_day.csv") as flights:
        assert [row["flight"] for row in csv.DictReader(scores)] == [
            row["flight"] for row in csv.DictReader(flights)
        ]
    evening, early, afternoon = json.loads(printed["curl -s"])["scores"]
    assert early > max(evening, afternoon)
