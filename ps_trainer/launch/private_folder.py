"""The folder for the Unix sockets of a job on one host. Only the job's user can enter it."""

import fcntl
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ps_trainer.errors import UserError

_PREFIX = "ps-trainer-sockets-"
_LONGEST_PARENT = 64  # in bytes; a socket's whole path may have 107
_MARK = "in-use"
_ADVICE = "set TMPDIR to a local folder of your own"


def folder_path(agreed_on: str | None = None) -> str:
    """A random path. With `agreed_on`, all of this user's processes derive the same path from that text."""
    parent = tempfile.gettempdir()
    name = f"{os.geteuid()} {agreed_on}".encode() if agreed_on else secrets.token_bytes()
    return os.path.join(
        parent if len(os.fsencode(parent)) <= _LONGEST_PARENT else "/tmp",
        _PREFIX + hashlib.sha256(name).hexdigest()[:16],
    )


@contextmanager
def private_folder(path: str) -> Iterator[str]:
    """Makes the folder, and removes it afterwards. First it removes those that killed jobs have left."""
    for other in Path(path).parent.glob(f"{_PREFIX}*"):
        with suppress(OSError, UserError):
            if (other / _MARK).exists():  # a folder without the mark is new, and not locked yet
                with _locked(str(other)):
                    remove_folder(str(other))
    with ExitStack() as stack:
        try:
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
            stack.enter_context(_locked(path))
            stack.callback(remove_folder, path)
            Path(path, _MARK).touch()
        except OSError as error:
            reason = "another job uses it" if isinstance(error, BlockingIOError) else error.strerror
            raise UserError(f"cannot keep the job's sockets in {path} ({reason}); {_ADVICE}") from None
        yield path


def check_private(path: str) -> None:
    """Refuses a folder that others can enter. Another user may have made it, if its name is predictable."""
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise UserError(f"{path} is to hold the job's sockets, but other users can enter it; {_ADVICE}")


def remove_folder(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """Holds an flock on the folder, which a crash releases. systemd's clean-up skips locked folders."""
    check_private(path)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
