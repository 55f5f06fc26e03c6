"""The command's frame: exit statuses, messages, and what it does not import."""

import subprocess
import sys
from importlib.metadata import version

import pytest

import ps_trainer

HEAVY = {"torch", "numba", "pyarrow", "passes", "server", "worker"}


def python(*arguments, folder=None):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=120
    )


def imported(*arguments):
    result = python("-X", "importtime", *arguments)
    assert result.returncode == 0, result.stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments", [("-m", "ps_trainer", "--help"), ("-c", "import ps_trainer; ps_trainer.Config")]
)
def test_help_and_the_package_load_nothing_heavy(arguments):
    modules = imported(*arguments)
    assert "ps_trainer" in modules
    assert not modules & HEAVY


def test_every_public_name_resolves():
    assert [getattr(ps_trainer, name).__name__ for name in ps_trainer.__all__] == ps_trainer.__all__


def test_a_wrong_config_is_one_message_and_status_2(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "output: o\npasses: {days: 20240101}\ndata: {path: d, label: y, dense: x}"
    )
    result = python("-m", "ps_trainer", "train", "job.yaml", "cluster.wokers=4", folder=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "error: job.yaml: cluster.wokers: unknown key; did you mean cluster.workers?\n"
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


def test_a_wrong_command_is_status_2(run):
    assert "Traceback" not in run("trian", status=2).err


def test_help_cuts_no_summary_short(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    commands = run("--help").out.partition("Commands:")[2]
    assert "rollback" in commands
    assert "..." not in commands


@pytest.mark.parametrize("out", ["taken", "taken/data"])
def test_partitioning_into_a_file_is_status_2(run, tmp_path, out):
    (tmp_path / "log.csv").write_text("time,click\n2024-01-01 00:00:00,1\n")
    (tmp_path / "taken").write_text("mine")
    error = run(f"partition log.csv --time-column time --out {out}", status=2).err
    assert error == f"error: --out: a file is in the way of the folder {out}; choose another\n"
    assert (tmp_path / "taken").read_text() == "mine"


def test_the_version_is_printed_and_modules_in_the_working_folder_hide_none_of_ours(tmp_path):
    (tmp_path / "typer.py").write_text("raise SystemExit(9)")
    assert (
        python("-m", "ps_trainer", "--version", folder=tmp_path).stdout
        == f"ps-trainer {version('ps-trainer')}\n"
    )
