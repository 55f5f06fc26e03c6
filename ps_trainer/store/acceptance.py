"""`accept`: a user's word that the data under a hold is real. It reaches the job as a file in the output."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from ps_trainer.errors import UserError
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease, is_held
from ps_trainer.store.output import Output
from ps_trainer.store.rollback import publish
from ps_trainer.store.snapshot import read_chain

_FILE = "accept.txt"  # holds a minute: a hold that began before it is accepted


def accept(output: Output) -> tuple[str, Literal["asked", "published", "noted"]]:
    """Returns the reason of the hold, and what became of it. If no job runs, it publishes by itself."""
    last = next(History(output).newest_first(), None)
    if last is None:
        raise UserError(f"{output.url} holds no pass; give the output folder of a job")
    if not last["held"] or last["end"] <= _published_until(output):
        raise UserError(f"{output.url} is under no hold, so there is nothing to accept")
    if not last["acceptable"]:
        raise UserError(f"the model itself is broken: {last['held']}. Return to a sound one with `rollback`")
    output.write(_FILE, str(last["end"]).encode())
    if is_held(output):
        return last["held"], "asked"
    with Lease(output, f"accept-{secrets.token_hex(8)}", os.getpid()) as lease:
        donefile = Donefile(output)
        record = donefile.last
        if not record.checkpoint or record.checkpoint.pass_.end != last["end"]:
            return last["held"], "noted"
        dump, key = publish(output, read_chain(output, record.checkpoint)), record.next_base_key(time.time())
        donefile.append(
            replace(record, kind="pass", dump=dump, base_key=key, reason="a hold was accepted"), lease
        )
    return last["held"], "published"


def accepted_until(output: Output) -> int:
    with suppress(ValueError):
        return int(output.read_or_empty(_FILE))
    return 0


def forget_acceptance(output: Output) -> None:
    output.remove(_FILE)


def _published_until(output: Output) -> int:
    dump = Donefile(output).last.dump
    return dump.pass_.end if dump else 0
