"""An output at an fsspec URL, treated as an object store: objects are written whole, never appended to."""

import base64
import hashlib
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import IO, Any

from ps_trainer.outages import retrying
from ps_trainer.storage import open_url, redact, walk

_WITHOUT_FOLDERS = {"s3", "gs", "gcs", "abfs", "az", "memory"}
_HADOOP = {"hdfs", "viewfs"}
_S3_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # how their names end, and those of their access points
_S3_MULTIPART_BYTES = 100 << 20  # from this size on, s3fs uploads in parts
_ONE_REQUEST_BYTES = 32 << 20  # a file up to this size is uploaded from memory


class Remote:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._fs, root = open_url(url, options)
        self._root = root.rstrip("/")
        self._pid = os.getpid()
        protocols = [self._fs.protocol] if isinstance(self._fs.protocol, str) else self._fs.protocol
        self._has_folders = _WITHOUT_FOLDERS.isdisjoint(protocols)
        self._is_hadoop = not _HADOOP.isdisjoint(protocols)
        self._takes_md5 = "s3" in protocols and not root.partition("/")[0].endswith(_S3_DIRECTORY_BUCKETS)

    @property
    def fs(self) -> Any:
        if self._pid != os.getpid():  # Connections and their event loop do not survive a fork.
            self._fs, _ = open_url(self._url, self._options)
            self._pid = os.getpid()
        return self._fs

    def path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def read(self, name: str, start: int = 0) -> bytes:
        return self.fs.cat_file(self.path(name))[start:]

    def exists(self, name: str) -> bool:
        # Unlike `info`, fsspec's own `exists` may take any error for absence.
        with suppress(FileNotFoundError):
            self.fs.info(self.path(name))
            return True
        return False

    def list(self, name: str) -> list[str]:
        paths = {path.rstrip("/") for path in self.fs.ls(self.path(name), detail=False)}
        return [posixpath.basename(path) for path in paths - {self.path(name)}]

    def remove(self, name: str) -> None:
        # fsspec's `rm` would read "[" or "*" anywhere in the output's path as a pattern.
        top = self.fs.info(self.path(name))
        below = walk(self.fs, self.path(name)) if top["type"] == "directory" else ()
        for details in (*below, top):
            # Where folders are only prefixes, a folder may still have an object of its own, as on Azure.
            is_folder = details["type"] == "directory" and self._has_folders
            with suppress(FileNotFoundError):
                (self.fs.rmdir if is_folder else self.fs.rm_file)(details["name"])

    def write(self, name: str, data: bytes, durable: bool) -> None:
        self._make_parent(name)
        if self._is_hadoop:
            self._write_and_rename(name, BytesIO(data), overwrite=True)
        else:
            self._put(name, data)

    @contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        """Spools to a nameless local file, so that the upload can be tried again from its start."""
        with tempfile.TemporaryFile() as spool:
            with open(os.dup(spool.fileno()), "wb") as file:
                yield file
            retrying(lambda: self._upload(spool, name), redact(self._url))

    def create(self, name: str, data: bytes, durable: bool) -> None:
        """Writes an object only if it is absent. `data` must differ from any other writer's."""
        self._make_parent(name)
        try:
            if self._is_hadoop:
                self._write_and_rename(name, BytesIO(data), overwrite=False)
            else:
                self._put(name, data, mode="create")
        except Exception as error:
            # The error does not show who won: stores word a refusal differently, and a write whose
            # reply was lost is refused when it is sent again. So the object is read back.
            try:
                stored = self.read(name)
            except FileNotFoundError:
                raise error from None
            if stored != data:
                raise FileExistsError(name) from None

    def sync(self, name: str) -> None:
        """An object is durable once it is written."""

    def _put(self, name: str, data: bytes, **options: str) -> None:
        """Without an MD5, SeaweedFS takes an upload that is cut off after its headers for an empty object."""
        if self._takes_md5 and len(data) < _S3_MULTIPART_BYTES:
            digest = hashlib.md5(data, usedforsecurity=False).digest()
            options["ContentMD5"] = base64.b64encode(digest).decode()
        self.fs.pipe_file(self.path(name), data, **options)

    def _upload(self, spool: IO[bytes], name: str) -> None:
        """An upload that fails leaves the old object as it was."""
        size = spool.seek(0, os.SEEK_END)
        spool.seek(0)
        self._make_parent(name)
        if self._has_folders:
            self._write_and_rename(name, spool, overwrite=True)
        elif size <= _ONE_REQUEST_BYTES:
            self._put(name, spool.read())
        else:
            self._upload_in_parts(spool, name)

    def _upload_in_parts(self, content: IO[bytes], name: str) -> None:
        """Closing an fsspec file commits what it has got so far, and so does collecting it as garbage."""
        target = self.fs.open(self.path(name), "wb")
        try:
            shutil.copyfileobj(content, target)
            target.close()
        except BaseException:
            with suppress(Exception):  # The first error is the one to report.
                target.discard()
            with suppress(AttributeError):
                target.closed = True
            raise

    def _write_and_rename(self, name: str, content: IO[bytes], overwrite: bool) -> None:
        """HDFS shows a file from the moment that it is opened, so a crash would leave it empty."""
        temporary = posixpath.join(posixpath.dirname(self.path(name)), f".{secrets.token_hex(8)}.tmp")
        try:
            with self.fs.open(temporary, "wb") as target:
                shutil.copyfileobj(content, target, 1 << 22)
            if not overwrite and self.exists(name):  # Unlike hdfs-native, pyarrow's client always overwrites.
                raise FileExistsError(name)
            self.fs.mv(temporary, self.path(name), **({"overwrite": overwrite} if self._is_hadoop else {}))
        except BaseException:
            with suppress(Exception):  # The first error is the one to report.
                self.fs.rm_file(temporary)
            raise

    def _make_parent(self, name: str) -> None:
        if self._has_folders:  # On S3 `makedirs` would create a misspelt bucket.
            self.fs.makedirs(posixpath.dirname(self.path(name)), exist_ok=True)
