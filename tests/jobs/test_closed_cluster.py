"""Real jobs on ZeroMQ: who gets in, what stays open, and where the secret goes."""

import os
import socket
import stat
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.jobs import faults
from tests.jobs.harness import assert_identical
from tests.launch.stage import TRUSTED, free_port, listening_ports, placed, write_secret
from tests.waiting import wait_until


def without_torch_rpc():
    """`import torch` loads torch's own module, so this takes that away, and ours too."""
    import torch.distributed

    del torch.distributed.rpc
    for name in ("torch.distributed.rpc", "ps_trainer.wire.torch_rpc"):
        sys.modules[name] = None


def family_of(*runs):
    supervisors = [psutil.Process(run.process.pid) for run in runs]
    return [each for supervisor in supervisors for each in (supervisor, *supervisor.children(recursive=True))]


def test_a_local_job_has_only_private_sockets_needs_no_torch_rpc_and_survives_kills_to_the_bit(sites):
    plain, closed = sites(), sites()
    for site in (plain, closed):
        site.settings |= {"train.strategy": "sync", "cluster.servers": 2, "model.name": "lr"}
        site.write_days(1, 400, 300)
    plain.train()
    closed.settings["cluster.transport"] = "zmq"
    (marker := closed.partition(3) / "_SUCCESS").unlink()
    kills = [closed.fault(*at, action=faults.kill_process) for at in ((faults.STEP, 5), (faults.APPLY, 20))]
    run = closed.start(without_torch_rpc, *kills)
    wait_until(lambda: "waiting for" in run.console, "the job waits")
    assert not any(process.net_connections("inet") for process in family_of(run))
    paths = {each.laddr for process in family_of(run) for each in process.net_connections("unix")} - {""}
    (folder,) = {Path(path).parent for path in paths}
    assert len(paths) == 4 and stat.S_IMODE(folder.stat().st_mode) == 0o700
    marker.touch()
    assert "TCP" not in run.wait()
    assert all(kill.fired for kill in kills) and not folder.exists()
    assert_identical(plain.state(), closed.state())


def test_strangers_and_noise_change_nothing_and_the_secret_shows_nowhere(site):
    secret = write_secret(site.folder / "secret")
    write_secret(site.folder / "wrong")
    site.settings |= {"cluster.secret_file": "secret", "cluster.servers": 2}
    site.settings |= {"model.name": "lr", "passes.save_predictions": True}
    site.write_pass(1, 3000, 3000, ready=False)
    site.write_days(1, 300, 200)
    start, address = partial(site.launch, "train", site.write_config()), f"127.0.0.1:{free_port()}"
    ranks = [start(*placed(rank, 4, address)) for rank in range(4)]
    wait_until(lambda: "waiting for" in ranks[0].console, "the job waits")
    before, family = site.status()["processes"], family_of(*ranks)
    shown = [str((process.cmdline(), process.environ())).encode() for process in family]

    wrong = start(*placed(4, 4, address), "cluster.secret_file=wrong")
    none = start(*placed(4, 4, address), "cluster.secret_file=null", TRUSTED)
    assert "cannot join: its secret is not that of rank 0; give all ranks" in wrong.wait(2)
    assert "cannot join: rank 0 asks for a secret, and this rank has none" in none.wait(2)

    ports, rng = listening_ports(family), np.random.default_rng(0)
    assert len(ports) == 5  # one for each role, and rank 0's for the other ranks
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")

    def send_noise():
        for port in ports:
            for opening in (b"", b"\xff", b"\x16\x03\x01", b"{", greeting):
                with socket.create_connection(("127.0.0.1", port)) as stranger, suppress(ConnectionError):
                    stranger.sendall(opening + rng.bytes(rng.choice([1, 100, 100_000])))

    send_noise()
    silent = [socket.create_connection(("127.0.0.1", port)) for port in ports]
    (site.partition(3) / "_SUCCESS").unlink()
    (site.partition(1) / "_SUCCESS").touch()
    wait_until(
        lambda: send_noise() or "20240101/3 " in ranks[0].console, "two passes are trained in the noise"
    )
    assert site.status()["processes"] == before
    (site.partition(3) / "_SUCCESS").touch()
    consoles = "".join(rank.wait() for rank in ranks)
    for connection in silent:
        connection.close()
    assert "restart" not in consoles and "secret_file" not in consoles
    site.assert_each_row_trained_once()

    written = [path for path in site.folder.rglob("*") if path.is_file() and path.name != "secret"]
    assert any(path.name == "manifest.json" for path in written)
    assert not any(secret.encode() in content for content in (*shown, *map(Path.read_bytes, written)))


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ([], None),
        (["cluster.address=[::1]:29400"], None),
        (["cluster.address=[::1]:29400", "cluster.secret_file=secret"], None),
        (["cluster.secret_file=public"], "every user of this host may read /"),
        (["train.strategy=collective"], None),
        (
            ["cluster.address=[::1]:29400", "cluster.secret_file=secret", "train.strategy=collective"],
            "which no secret protects",
        ),
    ],
)
def test_check_says_what_stays_open(site, overrides, warning):
    write_secret(site.folder / "secret")
    write_secret(site.folder / "public")
    os.chmod(site.folder / "public", 0o644)
    site.write_pass(0, 500)
    console = site.command("check", site.write_config(), *overrides)
    found = [line for line in console.splitlines() if "secret_file" in line or "protects" in line]
    assert len(found) == bool(warning) and all(
        line.startswith("Warning") and warning in line for line in found
    )


@pytest.mark.parametrize(
    ("content", "override", "words"),
    [
        (None, "seed=0", "there is no file /"),
        (None, f"cluster.secret_file={'hunter2' * 5}", "looks like the secret itself"),
        (None, "cluster.secret_file=.", "(Is a directory)"),
        ("\n", "seed=0", "secret holds 0 bytes"),
        ("hunter2hunter2", "seed=0", "secret holds 14 bytes"),
        ("x" * 5000, "seed=0", "seems to be another file"),
        ("x" * 32, "cluster.transport=rpc", "remove cluster.transport"),
    ],
    ids=["missing", "pasted", "folder", "empty", "short", "long", "rpc"],
)
def test_a_secret_that_would_not_protect_the_job_is_refused(site, content, override, words):
    if content:
        (site.folder / "secret").write_text(content)
    site.settings |= {"cluster.secret_file": "secret"}
    for console in (
        site.command("check", site.write_config(), override, expect=2),
        site.launch("train", site.write_config(), override).wait(2),
    ):
        assert words in console and "hunter2" not in console
        assert "rpc" in override or "openssl rand -hex 32" in console


def test_check_asks_for_a_choice_if_other_hosts_may_join(site):
    console = site.command("check", site.write_config(), "cluster.address=node1:29400", expect=2)
    assert "  cluster.secret_file: job.secret " in console and "  cluster.transport: rpc " in console
