"""Changes to an output that a command asks for, and that only the holder of the lease may make.

The command leaves its request in the output. A running job carries it out and leaves an answer. If no job
runs, the command takes the lease and does the same. A request stays until it is done, so whoever holds the
lease next finishes what a crash has interrupted.
"""

import json
import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress

import msgspec
from msgspec import Struct

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.store.acceptance import forget_acceptance
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.erasure.erase import Erasure, LogPause, erase
from ps_trainer.store.history import History
from ps_trainer.store.lease import Lease, LeaseTaken, is_held
from ps_trainer.store.output import Output
from ps_trainer.store.rollback import Rollback, roll_back

Change = Rollback | Erasure

_REQUEST, _ANSWER = ".request", ".answer"


class Result(Struct):
    text: str
    """What was done, or why it was refused."""
    exit_status: int = 0


def poll_seconds(output: Output) -> float:
    return 0.2 if output.is_local else 2.0


def submit(output: Output, change: Change, on_wait: Callable[[], None] = lambda: None) -> str:
    """Returns what was done, once it is. `on_wait` is called once, if another process has the lease."""
    name = f"{time.time_ns() // 1000}{secrets.randbelow(10**6):06}"
    # msgspec's own JSON refuses the surrogates that a command's arguments may hold.
    output.write(name + _REQUEST, json.dumps(msgspec.to_builtins(change)).encode())
    try:
        is_waiting = False
        while output.exists(name + _REQUEST):
            if is_held(output) or not _carry_out_alone(output):
                if not is_waiting:
                    is_waiting = True
                    on_wait()
                time.sleep(poll_seconds(output))
    finally:  # A command that fails or is interrupted takes its request back.
        output.remove(name + _REQUEST)
    if not (answer := output.read_or_empty(name + _ANSWER)):
        raise Failure(f"{output.path(name + _REQUEST)} was removed before it was done; run the command again")
    output.remove(name + _ANSWER)
    result = msgspec.convert(json.loads(answer), Result)
    if result.exit_status:
        raise (UserError if result.exit_status == UserError.exit_status else DamageError)(result.text)
    return result.text


def pending(output: Output) -> list[str]:
    """The names of the requests that are not done, oldest first."""
    return list(map(str, output.numbered("", _REQUEST)))


def is_rollback_pending(output: Output) -> bool:
    with suppress(UserError):  # `carry_out` refuses that request
        return any(isinstance(_read(output, name), Rollback) for name in pending(output))
    return False


def carry_out(
    output: Output, donefile: Donefile, history: History, lease: Lease, pause_logs: LogPause = nullcontext
) -> list[Result]:
    """Does all that is pending. No save may be under way."""
    results = []
    for name in pending(output):
        try:
            if not (change := _read(output, name)):
                continue
            if isinstance(change, Erasure):
                result = Result(erase(output, donefile, lease, change, pause_logs))
            else:
                result = Result(roll_back(output, donefile, history, lease, change))
                forget_acceptance(output)  # or the passes that are trained again would be accepted unseen
        except (UserError, DamageError) as refusal:
            result = Result(str(refusal), refusal.exit_status)
        output.write(name + _ANSWER, json.dumps(msgspec.to_builtins(result)).encode())
        output.remove(name + _REQUEST)
        output.sync("")  # After a power cut, a rollback must not be done a second time.
        results.append(result)
    return results


def _read(output: Output, name: str) -> Change | None:
    """None if its command has taken it back."""
    try:
        return msgspec.convert(json.loads(output.read(name + _REQUEST)), Change)
    except FileNotFoundError:
        return None
    except ValueError:
        raise UserError("the job cannot read this request; run the command with the job's release") from None


def _carry_out_alone(output: Output) -> bool:
    """False if a job or another command has taken the lease first."""
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(Lease(output, f"command-{secrets.token_hex(8)}", os.getpid()))
        except LeaseTaken:
            return False
        carry_out(output, Donefile(output), History(output), lease)
    return True
