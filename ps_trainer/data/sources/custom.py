"""Reads a file with the user's own code: the program in `data.command` or the function in `data.reader`."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any, BinaryIO, cast

from ps_trainer import user_code, variables
from ps_trainer.data.files import DataFile
from ps_trainer.data.sources.opening import local_copy
from ps_trainer.data.sources.streams import from_pieces, pieces_of
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset
from ps_trainer.storage import describe, redact


@contextmanager
def piped(file: DataFile, data: Dataset) -> Iterator[BinaryIO]:
    """Streams what `data.command` prints. If the command fails, the stream raises instead of ending."""
    command = data.command or ()
    arguments = [variables.expand(each, "data.command") for each in command]
    with local_copy(file, data) as path, open(path, "rb") as content, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(arguments, stdin=content, stdout=subprocess.PIPE, stderr=errors)
        except OSError as error:
            raise UserError(f"data.command: {command[0]} cannot be started: {describe(error)}") from None

        def output() -> Iterator[bytes]:
            yield from pieces_of(cast(BinaryIO, process.stdout))
            if status := process.wait():
                ending = f"exit status {status}" if status > 0 else signal.strsignal(-status)
                raise UserError(
                    f"{redact(file.path)}: data.command {redact(shlex.join(command))} failed ({ending})"
                    + variables.hide(_end_of_stderr(errors))
                )

        with process:
            try:
                yield from_pieces(output())
            finally:
                process.kill()


def _end_of_stderr(errors: IO[bytes]) -> str:
    errors.seek(max(errors.seek(0, os.SEEK_END) - 2000, 0))
    text = errors.read().decode(errors="replace").strip()
    return f", saying:\n{text}" if text else ""


def read_with_function(file: DataFile, data: Dataset) -> Iterator[Any]:
    """Yields the batches that `data.reader` yields, or the one table that it returns."""
    function = find_reader(data.reader or "")
    with local_copy(file, data) as path:
        try:
            result = function(path)
            is_table = isinstance(result, dict) or hasattr(result, "columns")
            yield from [result] if is_table else result
        except Exception as error:
            raise UserError(f"{redact(file.path)}: data.reader failed: {_trace(error)}") from error


@cache
def find_reader(name: str) -> Callable[[str], Any]:
    place, _, attribute = name.rpartition(":")
    if not place:
        raise UserError(f'data.reader: write "file.py:function" or "package.module:function", not "{name}"')
    try:
        module = user_code.load_code("data.reader", place).module
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"data.reader: {place} cannot be imported: {_trace(error)}") from error
    if not callable(function := getattr(module, attribute, None)):
        raise UserError(f'data.reader: {place} has no function "{attribute}"')
    if place.endswith(".py"):  # a reader may import its siblings when it is called
        sys.path.append(os.path.dirname(place))
    return function


def _trace(error: Exception) -> str:
    """Describes an error, with the line of the user's own code that led to it."""
    frames, ours = traceback.extract_tb(error.__traceback__), (__file__, user_code.__file__)
    own = next((each for each in frames if each.filename not in ours and os.path.isfile(each.filename)), None)
    return f"{type(error).__name__}: {error}" + (f" ({own.filename} line {own.lineno})" if own else "")
