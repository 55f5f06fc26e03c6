"""Classifies the errors of stores as transient or permanent, and retries requests after transient ones."""

import errno
import logging
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from typing import TypeVar

from ps_trainer import progress
from ps_trainer.errors import Failure

log = logging.getLogger("ps_trainer")
T = TypeVar("T")

RETRY_DELAYS: tuple[float, ...] = (0.2, 0.5, 1, 2, 4, 8, 15)
"""The longest delay, in seconds, before each retry in a command other than training."""
JOB_DELAYS = (0.2, 0.5, 1, 2, 3, 5)
"""The longest delay before each retry in a job. The last one repeats until the outage ends."""
BLIP_SECONDS = 1.0
"""Failures shorter than this are not reported as outages, and are retried even while the job stops."""

NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
UNSUPPORTED = {
    errno.EACCES,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EPERM,
    errno.ESPIPE,
    errno.EXDEV,
}
_LASTING_ERRNOS = NO_ROOM | UNSUPPORTED | {errno.ELOOP, errno.ENAMETOOLONG, errno.EROFS}
# The stores' clients are optional and raise more than OSError, so the types are matched by name.
_NETWORK_ERRORS = {
    *("ConnectionError", "HTTPClientError"),  # botocore
    *("ClientConnectionError", "ClientPayloadError", "FSTimeoutError"),  # aiohttp and fsspec
    *("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),  # Azure
    *("TransportError", "RetryError", "ChecksumError"),  # Google's libraries, and gcsfs
}
_LOGIN_ERRORS = {"PermissionError", "NoCredentialsError", "ClientAuthenticationError", "RefreshError"}
# These failures have no type or code of their own. gcsfs raises a bare OSError for HTTP 403, and
# hdfs-native a RuntimeError that quotes the name node's Java exception.
_LOGIN_TEXTS = ("Forbidden: ", "AccessControlException")
_HDFS_IS_AWAY = ("SafeModeException", "StandbyException", "RetriableException", "could only be replicated")


@dataclass
class OutagePolicy:
    """How a job's process waits for a store that is unavailable."""

    seconds: float
    stopping: threading.Event
    report: Callable[[str | None], None]
    """Called before each retry with what the process waits for, and with None when the wait is over."""
    follows_commit: bool = False
    """Whether the job committed before this process began, which proves its paths and credentials right."""
    served: set[tuple[str, str]] = field(default_factory=set)
    """The pairs of a remote store and a kind of request that have succeeded at least once."""


_policy: OutagePolicy | None = None
_single_attempt = ContextVar("single_attempt", default=False)


@contextmanager
def waiting_for_outages(policy: OutagePolicy) -> Iterator[None]:
    """Within the block, the requests of all threads wait out outages."""
    global _policy
    outer, _policy = _policy, policy
    try:
        yield
    finally:
        _policy = outer


@contextmanager
def single_attempt() -> Iterator[None]:
    """Turns off retries in this thread, for periodic work such as uploading a log."""
    token = _single_attempt.set(True)
    try:
        yield
    finally:
        _single_attempt.reset(token)


def follows_commit() -> bool:
    """Whether the job committed before this process began. If so, a missing folder means an outage."""
    return bool(_policy and _policy.follows_commit)


def unmounted() -> OSError:
    """The error for a folder that the job has used and that has vanished, as when a volume is unmounted."""
    return OSError(errno.ENODEV, "its folder was there, and does not exist now")


def log_outage(awaited: str | None) -> None:
    """Reports the outages of a job that does not hold the lease yet, and so may not write to its output."""
    if awaited:
        print(f"waiting for {awaited}", file=sys.stderr)


def retrying(action: Callable[[], T], place: str, access: str | None = None) -> T:
    """Retries `action` while it fails with transient errors. `place` is logged, so it must hold no secret.

    `access` names the kind of request, such as "list data". Once a remote store has served a job such a
    request, the settings are known to be right. From then on even denied access is retried, since
    credentials expire and are renewed.
    """
    policy, began, is_reported = _policy, time.monotonic(), False
    delays = chain(JOB_DELAYS, repeat(JOB_DELAYS[-1])) if policy else iter(RETRY_DELAYS)
    if policy and access and (store := place.partition("://")[2].partition("/")[0]):
        action = partial(_call_with_proof, action, (store, access), policy.served)
    try:
        while True:
            try:
                with progress.working():
                    return action()
            except Exception as error:
                delay, waited = next(delays, None), time.monotonic() - began
                if delay is None or _single_attempt.get() or not is_transient(error):
                    raise
                if policy and waited >= (BLIP_SECONDS if policy.stopping.is_set() else policy.seconds):
                    raise
                cause = _name_of(error)
            if policy and waited >= BLIP_SECONDS:
                is_reported = True
                policy.report(f"{place} to answer again ({cause})")
            else:
                log.warning("a request for %s failed (%s); trying again within %g s", place, cause, delay)
            with progress.waiting():
                time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
    finally:
        if policy and is_reported:
            policy.report(None)


def _call_with_proof(action: Callable[[], T], request: tuple[str, str], served: set[tuple[str, str]]) -> T:
    try:
        result = action()
    except (Failure, *_LASTING_ERRORS):
        raise
    except Exception as error:
        is_proven = request in served or follows_commit()
        if is_proven and not is_transient(error) and getattr(error, "errno", None) not in NO_ROOM:
            raise ConnectionError(errno.EACCES if is_refusal(error) else errno.EIO, str(error)) from None
        raise
    served.add(request)
    return result


def _name_of(error: Exception) -> str:
    """A short name for the error, used in place of its text, which may quote credentials."""
    if (code := getattr(error, "errno", 0)) in errno.errorcode:
        return os.strerror(code)
    return f"HTTP status {status}" if (status := _http_status(error)) else type(error).__name__


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    error = _unwrapped(error)
    if _has_type(error, _NETWORK_ERRORS) or getattr(error, "retryable", False):
        return True
    if is_refusal(error):
        return False
    if status := _http_status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING_ERRORS) and error.errno not in _LASTING_ERRNOS
    return any(text in str(error) for text in _HDFS_IS_AWAY)


def is_refusal(error: BaseException) -> bool:
    """Whether the credentials are wrong, or lack the permission."""
    error = _unwrapped(error)
    has_text = any(text in str(error) for text in _LOGIN_TEXTS)
    return has_text or _has_type(error, _LOGIN_ERRORS) or _http_status(error) in (401, 403)


def _unwrapped(error: BaseException) -> BaseException:
    """adlfs raises some of Azure's errors as the cause of a plain one."""
    return (error.__cause__ or error) if type(error) in (RuntimeError, ValueError) else error


def _has_type(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _http_status(error: BaseException) -> int | None:
    """The error's HTTP status, which aiohttp, Azure and gcsfs each keep in a different attribute."""
    values = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((value for value in values if isinstance(value, int) and value >= 400), None)
