"""Faults for jobs. Each wraps a function; in a real job, every role inherits that from the supervisor."""

import functools
import importlib
import itertools
import os
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

STEP = "worker.client:Client.send"
APPLY = "server.policies.base:UpdatePolicy.update"
RECORD = "ps_trainer.store.donefile:Donefile.append"

patcher = pytest.MonkeyPatch()  # a job in the test's own process replaces it, and undoes its patches
stopping = threading.Event()  # of a job in the test's own process


def wrap(target, around):
    """Replaces "module:path" by `around(original, *args, **kwargs)`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)
    patcher.setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def pause_for_saves():
    """Nothing is trained while a save is written, so that a test knows where the job stands at a commit."""

    def around(original, committer, *args):
        original(committer, *args)
        committer.finish()

    wrap("passes.commit.committer:Committer.commit", around)


def skip_tracing():
    """Saves hold no program, as if the model could not be exported. A trace takes longer than most jobs."""
    for name in ("trace", "cached_program"):
        patcher.setattr(f"ps_trainer.store.models.{name}", lambda *_: None)


def kill_process(supervisor):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_process(supervisor):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(supervisor):
    """Heartbeats go on, unlike in a frozen process."""
    threading.Event().wait()


def kill_job(supervisor):
    os.kill(supervisor, signal.SIGKILL)
    kill_process(supervisor)


def terminate_job(supervisor):
    os.kill(supervisor, signal.SIGTERM)


def ask_to_stop(supervisor):
    """What a role makes of SIGTERM. It needs no real process."""
    stopping.set()


@dataclass
class Fault:
    """Fires once, in the first process that reaches its `nth` call of `target`, and leaves a marker."""

    marker: Path
    target: str
    nth: int = 1
    action: object = kill_job
    after: bool = False
    while_scoring: bool = False  # whether a worker's steps count in scoring, in place of those in training

    @property
    def fired(self):
        return self.marker.exists()

    @property
    def needs_processes(self):
        return self.action is not ask_to_stop

    def __call__(self):
        supervisor, calls, is_counted = os.getpid(), [0], [True]

        def note_task(original, worker, work):
            is_counted[0] = work.task.learn != self.while_scoring
            return original(worker, work)

        def around(original, *args, **kwargs):
            if not is_counted[0]:
                return original(*args, **kwargs)
            calls[0] += 1
            due = calls[0] == self.nth
            if due and not self.after:
                self._fire(supervisor)
            result = original(*args, **kwargs)
            if due and self.after:
                self._fire(supervisor)
            return result

        if self.target == STEP:
            wrap("worker.loop:Worker.work", note_task)
        wrap(self.target, around)

    def _fire(self, supervisor):
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            return
        self.action(supervisor)


def slow_worker_0():
    def around(original, client, *args):
        if client._worker == 0:
            time.sleep(0.02)
        return original(client, *args)

    wrap(STEP, around)


@dataclass
class HalfSentPush:
    """Kills a worker between its calls to two servers, once the first has applied the push."""

    marker: Path
    reached: int  # the server that gets the push
    needs_processes = True

    @property
    def fired(self):
        return self.marker.exists()

    def __call__(self):
        from ps_trainer.wire.messages import Step

        def around(original, client, push, pull):
            if push and push.update and push.source.chunk.batches[0].first == 3 and not self.fired:
                self.marker.touch()
                step = Step(client._worker, client._push(push, self.reached), None)
                client._transport.call(self.reached, step).answer()
                kill_process(None)
            return original(client, push, pull)

        wrap(STEP, around)


@dataclass
class Meanwhile:
    """Runs `action` before the `nth` call of `target`, in a job in the test's own process.

    The passes before that call are committed by then.
    """

    target: str
    nth: int
    action: object
    fired: bool = False

    def __call__(self):
        calls = itertools.count(1)
        pause_for_saves()

        def around(original, *args, **kwargs):
            if next(calls) == self.nth:
                self.fired = True
                self.action()
            return original(*args, **kwargs)

        wrap(self.target, around)
