"""`python actor.py CONFIG [KEY=VALUE…]`: the real supervisor, with roles that only act the part.

Roles write what happens to them to `events`, beside the config, and obey files named `cue-ROLE-INDEX` there.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from ps_trainer.config import Config, load, parse_overrides
from ps_trainer.errors import Failure, UserError
from ps_trainer.launch.job import run
from ps_trainer.launch.supervision.link import Link

FOLDER = Path(sys.argv[1]).parent


def note(link: Link, event: str, **facts: object) -> None:
    line = {"event": event, "name": f"{link.role}-{link.index}", "pid": os.getpid(), **facts}
    with open(FOLDER / "events", "a") as events:
        events.write(json.dumps(line) + "\n")


def lead(link: Link) -> None:
    while True:
        generation, cause = link.next_generation()
        link.announce(generation, 1000 + generation)
        link.joined()
        note(link, "joined", generation=generation, cause=cause, restarts=link.restarts)


def follow(link: Link) -> None:
    while True:
        generation, host, port = link.next_group()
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
        interface=os.environ["TP_SOCKET_IFNAME"],
        workers=config.cluster.workers,
        local_worker=link.local_worker,
        threads=link.threads,
    )
    threading.Thread(target=lead if leads else follow, args=(link,), daemon=True).start()
    cue_file = FOLDER / f"cue-{link.role}-{link.index}"
    slow = False
    while slow or not (leads and link.stopping.is_set()):
        if not cue_file.exists():
            time.sleep(0.03)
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


def warm_up(config: Config) -> None:
    if "ACTOR_CANNOT_LOAD" in os.environ:
        raise UserError("model.py is missing here")


if __name__ == "__main__":
    try:
        sys.exit(run(load(sys.argv[1], parse_overrides(sys.argv[2:])), play, warm_up))
    except Failure as failure:
        print(failure, file=sys.stderr)
        sys.exit(failure.exit_status)
