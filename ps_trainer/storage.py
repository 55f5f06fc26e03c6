"""Opens fsspec URLs with uncached listings, and keeps credentials out of error messages."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import MethodType
from typing import Any
from urllib.parse import unquote

from ps_trainer import variables
from ps_trainer.errors import OutageError, UserError
from ps_trainer.outages import is_transient, retrying

_EXTRAS = {"s3fs": "s3", "adlfs": "azure", "gcsfs": "gcs", "libhdfs": "hdfs", "libjvm": "hdfs"}
"""The extra to install, by the name of the missing library in fsspec's error."""
_GCS = ("gs:", "gcs:")

# A password may hold "/" and "@". A user name with no password is no secret, as in abfs://container@account,
# except over HTTP, where it may be a token.
_LOGIN = re.compile(r"(?<=://)[^/:@\s]*:(?!\d+/)(?P<password>[^@\s]*(?:@[^/@\s]*)*)@")
_HTTP_TOKEN = re.compile(r"(https?://)[^/@\s]+@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]*=[^\s'\"]*")
# Where HDFS's Java stack trace, or Azure's full response, begins in an error's text.
_SERVER_DETAILS = re.compile(r"\n\tat |\nRequestId:|\nErrorCode:")
_PUBLIC_OPTION = re.compile(r"endpoint|region|host")


def is_url(location: str) -> bool:
    return "://" in location


def open_url(url: str, options: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    """The filesystem of a path or URL, and the path within it. Open it again after a fork."""
    import fsspec  # Imported here, so that commands on a local output start sooner.

    if not is_url(url):
        # A plain path is never parsed, so "::" in a folder's name is just text.
        return fsspec.filesystem("file"), url

    def connect() -> tuple[Any, str]:
        try:
            return fsspec.url_to_fs(url, **_with_defaults(url, options or {}))
        except (ImportError, OSError) as error:
            if extra := next((extra for word, extra in _EXTRAS.items() if word in str(error)), None):
                raise UserError(f"cannot open {redact(url)}; pip install 'ps-trainer[{extra}]'") from None
            raise

    try:
        fs, path = retrying(connect, redact(url))
    except UserError:
        raise
    except Exception as error:
        problem = f"cannot open {redact(url)}: {describe(error, url, options)}"
        if is_transient(error):
            raise outage(problem) from None
        raise UserError(f"{problem}; check the URL and storage_options") from None
    # A cached listing hides what other processes write. Not all filesystems take this as an option.
    fs.dircache.use_listings_cache = False
    fs.dircache.clear()
    # The clients' own retries would hide an outage for minutes.
    if type(fs).__module__.startswith("s3fs"):
        fs.retries = 1
    if type(fs).__module__.startswith("gcsfs"):  # It ignores `retries`: a decorator has fixed their number.
        fs._request = MethodType(inspect.unwrap(type(fs)._request), fs)
    return fs, path


def open_for_ranges(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """Like `open_url`, for reading parts of files as they are stored.

    GCS sends an object that has `Content-Encoding: gzip` with that header, and aiohttp would then fail to
    unpack a part of it.
    """
    if url.startswith(_GCS):
        session = {**(options.get("session_kwargs") or {}), "auto_decompress": False}
        options = {**options, "session_kwargs": session}
    return open_url(url, options)


def _with_defaults(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if url.startswith(("hdfs:", "viewfs:")):  # More attempts would hide an outage for minutes.
        return {"dfs.client.failover.max.attempts": "4", **options}
    if url.startswith(("s3:", "s3a:")):  # `Remote` sends an MD5, and some servers take only one checksum.
        config = {"request_checksum_calculation": "when_required", **(options.get("config_kwargs") or {})}
        return {**options, "config_kwargs": config}
    if url.startswith(_GCS):  # For so many seconds gcsfs retries its calls over gRPC; by default for 60.
        return {"retry_timeout": 1, **options}
    return dict(options)


def walk(fs: Any, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[dict[str, Any]]:
    """The details of each entry below a folder whose name is `wanted`. A folder comes after its contents.

    fsspec's own `walk` and `find` take a folder that they cannot list for an empty one.
    """
    for details in fs.ls(folder, detail=True):
        path = details["name"].rstrip("/")
        if path.strip("/") != folder.strip("/") and wanted(path.rpartition("/")[2]):
            if details["type"] == "directory":
                with suppress(FileNotFoundError):  # It was removed since it was listed.
                    yield from walk(fs, path, wanted)
            yield details


def outage(problem: str) -> OutageError:
    return OutageError(f"{problem}; run the same command again when the store answers")


def redact(text: str) -> str:
    """A URL, or a text that quotes URLs, without logins, query strings and tokens from the environment."""
    text = variables.hide_in_urls(text)
    return _QUERY.sub(r"\1", _HTTP_TOKEN.sub(r"\1", _LOGIN.sub("", text)))


def describe(error: BaseException, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """The cause of a storage error, safe to show. Raise it `from None`, or a traceback shows the original."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return mask(_SERVER_DETAILS.split(text)[0], url, options)


def mask(text: str, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """A text without the logins of any URL, and without the secrets of this URL and these options."""
    text = variables.hide(redact(text))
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
