"""Faults for real jobs. Each wraps a function in the supervisor, from which every role inherits it."""

import functools
import importlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

STEP = "worker.loop:Servers.send"
APPLY = "server.shard:Shard.apply"
RECORD = "ps_trainer.store.donefile:Donefile.append"


def wrap(target, around):
    """Replaces "module:path" by `around(original, *args, **kwargs)`."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))


def kill_process(supervisor):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_process(supervisor):
    os.kill(os.getpid(), signal.SIGSTOP)


def kill_job(supervisor):
    os.kill(supervisor, signal.SIGKILL)
    kill_process(supervisor)


def terminate_job(supervisor):
    os.kill(supervisor, signal.SIGTERM)


@dataclass
class Fault:
    """Fires once, in the first process that reaches its `nth` call of `target`, and leaves a marker."""

    marker: Path
    target: str
    nth: int = 1
    action: object = kill_job
    after: bool = False

    @property
    def fired(self):
        return self.marker.exists()

    def __call__(self):
        supervisor, calls = os.getpid(), [0]

        def around(original, *args, **kwargs):
            calls[0] += 1
            due = calls[0] == self.nth
            if due and not self.after:
                self._fire(supervisor)
            result = original(*args, **kwargs)
            if due and self.after:
                self._fire(supervisor)
            return result

        wrap(self.target, around)

    def _fire(self, supervisor):
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            return
        self.action(supervisor)


def slow_worker_0():
    def around(original, servers, *args):
        if servers._worker == 0:
            time.sleep(0.05)
        return original(servers, *args)

    wrap(STEP, around)


@dataclass
class HalfSentPush:
    """Kills a worker between its calls to two servers, once the first has applied the push."""

    marker: Path
    reached: int  # the server that gets the push

    @property
    def fired(self):
        return self.marker.exists()

    def __call__(self):
        from ps_trainer.wire.messages import Step
        from ps_trainer.wire.transport import Call

        def around(original, servers, push, pull, with_state):
            if push and push.update and push.of.chunk.spans[0].first == 3 and not self.fired:
                self.marker.touch()
                Call(self.reached, Step(servers._worker, servers._push(push, self.reached), None)).answer()
                kill_process(None)
            return original(servers, push, pull, with_state)

        wrap(STEP, around)
