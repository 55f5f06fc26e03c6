"""Distinguishes stalled work from legitimate waiting, for `cluster.stall_seconds`.

A thread marks what it does with `working` and `waiting`, which may nest. Entering or leaving either counts as
progress. Only a thread whose innermost mark is `working` can stall.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_at_work: dict[int, list[float]] = {}  # by thread: the seconds since its last progress, as a list of one


def working() -> AbstractContextManager[None]:
    """Marks code that must return or make progress in time: a model, a reader, a call to a store."""
    return _marked(True)


def waiting() -> AbstractContextManager[None]:
    """Marks a wait that may be long for a good reason: for data, a store or another process."""
    return _marked(False)


@contextmanager
def _marked(is_work: bool) -> Iterator[None]:
    thread = threading.get_ident()
    was_work = _at_work.pop(thread, None) is not None
    if is_work:
        _at_work[thread] = [0.0]
    try:
        yield
    finally:
        if was_work:
            _at_work[thread] = [0.0]
        else:
            _at_work.pop(thread, None)


def find_stall(elapsed: float, limit: float) -> str | None:
    """Adds `elapsed` seconds to each working thread's timer, and returns the stack of one beyond the limit.

    The caller keeps the time, so that it can leave out the time for which the whole process was frozen.
    """
    for thread, seconds in _at_work.copy().items():
        seconds[0] += elapsed
        if seconds[0] > limit and (frame := sys._current_frames().get(thread)):
            return "".join(traceback.format_stack(frame)).rstrip()
    return None
