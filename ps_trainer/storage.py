"""Opening any fsspec URL: fresh listings, retries, and no secret in a message."""

import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from ps_trainer.errors import UserError

log = logging.getLogger("ps_trainer")
T = TypeVar("T")

RETRY_DELAYS: tuple[float, ...] = (0.2, 0.5, 1, 2, 4, 8, 15)
"""The longest pause, in seconds, before each further attempt."""

_LASTING_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_LASTING_ERRNOS = NO_ROOM | {errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOSYS, errno.EROFS}
# botocore and aiohttp are optional, and their network errors are not OSErrors, so these go by name.
_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError", "ClientConnectionError", "ClientPayloadError"}

# A password may hold "/" and "@". A user name with no password is no secret, as in abfs://container@account,
# except over HTTP, where it may be a token.
_LOGIN = re.compile(r"(?<=://)[^/:@\s]*:(?!\d+/)(?P<password>[^@\s]*(?:@[^/@\s]*)*)@")
_HTTP_TOKEN = re.compile(r"(https?://)[^/@\s]+@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
_PUBLIC_OPTION = re.compile(r"endpoint|region|host")


def is_url(location: str) -> bool:
    return "://" in location


def open_url(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The filesystem of a path or URL, and the path within it. Open it again after a fork."""
    import fsspec  # Imported here, so that commands on a local output start sooner.

    if not is_url(url):
        # A plain path is never parsed, so "::" in a folder's name is just text.
        return fsspec.filesystem("file"), url
    try:
        fs, path = retrying(lambda: fsspec.url_to_fs(url, **(options or {})))
    except Exception as error:
        fix = "pip install 'ps-trainer[s3]'" if "s3fs" in str(error) else "check the URL and storage_options"
        raise UserError(f"cannot open {redact(url)}: {describe(error, url, options)}; {fix}") from None
    # A cached listing hides what other processes write. Some filesystems refuse this as an argument.
    fs.dircache.use_listings_cache = False
    fs.dircache.clear()
    return fs, path


def retrying(action: Callable[[], T]) -> T:
    """Calls `action`, and again with growing pauses while it fails in a way that may pass."""
    for delay in RETRY_DELAYS:
        try:
            return action()
        except Exception as error:
            if not is_transient(error):
                raise
            # Only the error's type is logged, since its text may quote credentials.
            log.warning("storage request failed (%s); trying again within %g s", type(error).__name__, delay)
        time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
    return action()


def is_transient(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING_ERRORS) and error.errno not in _LASTING_ERRNOS
    if isinstance(status := getattr(error, "status", None), int):
        return status in (408, 429) or status >= 500
    return any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)


def redact(text: str) -> str:
    """A URL, or a text that quotes URLs, without logins and query strings."""
    return _QUERY.sub(r"\1", _HTTP_TOKEN.sub(r"\1", _LOGIN.sub("", text)))


def describe(error: BaseException, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """The cause of a storage error, safe to show. Raise it `from None`, or a traceback shows the original."""
    return mask(getattr(error, "strerror", None) or str(error) or type(error).__name__, url, options)


def mask(text: str, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """A text without the logins of any URL, and without the secrets of this URL and these options."""
    text = redact(text)
    passwords = [login["password"] for login in _LOGIN.finditer(url)]
    secrets = {*passwords, *map(unquote, passwords), *_secrets(options)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def _secrets(option: Any) -> Iterator[str]:
    """Every text among the options counts as a secret, unless its name says that it is an address."""
    if isinstance(option, str):
        yield option
    elif isinstance(option, Mapping):
        yield from _secrets([value for key, value in option.items() if not _PUBLIC_OPTION.search(str(key))])
    elif isinstance(option, list | tuple):
        for value in option:
            yield from _secrets(value)
