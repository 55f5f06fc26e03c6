"""Runs a function in a background thread that is watched for stalls."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ps_trainer import progress

T = TypeVar("T")


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not hold up the end of its process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with progress.working():
                result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
