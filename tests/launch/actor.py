"""`python actor.py CONFIG [KEY=VALUE…]`: the real supervisor, with roles that only act the part.

Roles write what happens to them to `events`, beside the config, and obey files named `cue-ROLE-INDEX` there.
Without arguments this is a fork server, which starts such jobs without the cost of their imports.
"""

import ctypes
import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from ps_trainer.config import Config, load, parse_overrides
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.children import flush_console
from ps_trainer.launch.job import run
from ps_trainer.launch.rendezvous import preflight
from ps_trainer.launch.supervision.link import Link
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.output import Output
from ps_trainer.wire.private_network import PrivateNetwork, inside

preflight.VISIBLE_SECONDS, preflight.CONNECT_SECONDS = 0.2, 0.5


def note(link: Link, event: str, **facts: object) -> None:
    line = {"event": event, "name": f"{link.role}-{link.index}", "pid": os.getpid(), **facts}
    with open("events", "a") as events:
        events.write(json.dumps(line) + "\n")


def lead(link: Link) -> None:
    while True:
        generation, causes, missing = link.next_generation()
        if missing:
            note(link, "waiting", missing=missing, cause=causes[-1] if causes else None)
            continue
        link.announce(generation, 1000 + generation)
        link.joined()
        note(link, "joined", generation=generation, cause=causes[-1] if causes else None)


def follow(link: Link) -> None:
    while True:
        generation, host, port = link.next_rendezvous()
        note(link, "joined", generation=generation, host=host, port=port)


def play(config: Config, link: Link) -> None:
    leads = (link.role, link.index) == ("server", 0)
    note(
        link,
        "born",
        supervisor=link.supervisor_pid,
        job=link.job,
        host=socket.gethostname(),
        address=link.address,
        folder=link.folder,
        network=inside(lambda: os.readlink("/proc/thread-self/ns/net")),
        interface=os.environ["TP_SOCKET_IFNAME"],
        workers=link.workers,
        local_worker=link.local_worker,
        threads=link.threads,
    )
    if leads and config.cluster.is_elastic:  # a rank that comes late looks for the lease
        Output(config.output).write("lease/stand-in", b"")
    threading.Thread(target=lead if leads else follow, args=(link,), daemon=True).start()
    cue_file = Path(f"cue-{link.role}-{link.index}")
    slow = False
    while slow or not (leads and link.stopping.is_set()):
        if not cue_file.exists():
            time.sleep(0.01)
            continue
        cue = cue_file.read_text()
        cue_file.unlink()
        match cue:
            case "finish":
                return
            case "raise":
                raise ZeroDivisionError("a bug in the model")
            case "refuse":
                raise UserError("part-2.csv line 118 is wrong")
            case "monitor":
                Monitor(config, Output(config.output), link.job).close("stopped")
            case "commit":
                link.committed()
            case "lose":
                link.lost("connection reset")
            case "spawn":
                note(link, "spawned", child=subprocess.Popen(["sleep", "600"]).pid)
            case "save slowly":
                slow = True
                note(link, "slow")
                link.stopping.wait()
        note(link, cue)
    note(link, "saved")


def load_roles(config: Config):
    if "ACTOR_CANNOT_LOAD" in os.environ:
        raise UserError("model.py is missing here")
    return play


def forbidden(*_: object) -> None:
    raise PermissionError


def serve() -> None:
    """Answers the requests of `ActorServer`. Returns only in a fork, which is then set up as a job."""
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None), flush=True)
            continue
        preload(request["arguments"], request["environment"])
        if not (pid := os.fork()):
            return become_job(**request)
        print(pid, flush=True)
    sys.exit()


def preload(arguments, environment) -> None:
    """Imports the slow modules that a job will need, once for all later jobs."""
    modules = ["fsspec.implementations.local"]
    if "cluster.transport=zmq" in arguments:
        modules += ["ps_trainer.wire.zeromq.transport", "cryptography.x509"]
    if "TORCHELASTIC_USE_AGENT_STORE" in environment:
        modules.append("torch.distributed")
    for module in modules:
        importlib.import_module(module)
    gc.freeze()


def become_job(arguments, console, environment, host_pid) -> None:
    os.setsid()
    for namespace in ("net", "uts", "mnt") if host_pid else ():
        with open(f"/proc/{host_pid}/ns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    with open(os.devnull) as nothing, open(console, "w") as file:
        for descriptor, source in enumerate((nothing, file, file)):
            os.dup2(source.fileno(), descriptor)
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read anew
    if "PYTHONPATH" in environment:
        sys.path.insert(0, environment["PYTHONPATH"])
    sys.argv[1:] = arguments


if __name__ == "__main__":
    if len(sys.argv) == 1:
        serve()
    os.chdir(Path(sys.argv[1]).parent)
    if "ACTOR_CANNOT_ENTER" in os.environ:
        PrivateNetwork.adopt = forbidden
    try:
        status = run(load(sys.argv[1], parse_overrides(sys.argv[2:])), load_roles)
    except Failure as failure:
        print(failure, file=sys.stderr)
        status = failure.exit_status
    flush_console()
    os._exit(status)  # tearing down the preloaded modules would take longer than most jobs
