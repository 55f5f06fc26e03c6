"""The folder of a checkpoint or a dump: safetensors files, and a manifest of their checksums."""

import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
from msgspec import Struct

from ps_trainer.clock import MINUTES_PER_DAY, Pass, to_datetime
from ps_trainer.errors import DamageError, UserError
from ps_trainer.spec import ModelSpec
from ps_trainer.store import record, upgrade
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.folders import FOLDER_NAME, MANIFEST
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, Ref, checksum
from ps_trainer.table.stats import Baseline

T = TypeVar("T")
R = TypeVar("R")

PUBLISHED_AGAIN = (
    "A running job publishes a damaged dump again by itself, and so does the next `ps-trainer train`"
)
WEIGHTS = "model/"
"""What the names of the dense net's weights start with, in the file whose role is "dense"."""
ADDED = "added"
"""The role of the file with a sample of the features that are made from the spec's `added` columns."""
RECENT = "recent"
"""The role of a checkpoint's file of the rows that are kept for rehearsal."""


class FileInfo(Struct, frozen=True):
    name: str
    size: int
    checksum: str
    role: str
    """What it holds, such as "dense"."""
    shard: int = 0
    """The server that wrote it."""
    count: int = 0
    """How many keys it holds."""


class StoredBaseline(Struct, frozen=True):
    """A `Baseline`, whose half-lives are those of the spec."""

    passes: float = 0
    sums: list[tuple[float, float, float]] = []

    @classmethod
    def of(cls, baseline: Baseline) -> "StoredBaseline":
        return cls(baseline.passes, list(map(tuple, baseline.sums.tolist())))


class Manifest(Struct, frozen=True, rename={"pass_": "pass"}):
    """The field names are the keys of the file, which leaves out only its own folder."""

    folder: str
    pass_: Pass
    spec: ModelSpec
    parent: Ref | None = None
    """The snapshot that this one holds the changes to. A full checkpoint and a base dump have none."""
    files: tuple[FileInfo, ...] = ()
    servers: int = 1
    baseline: StoredBaseline = StoredBaseline()
    state: dict[str, Any] = {}
    """Of a checkpoint: what the pass loop needs in order to go on from here."""
    settings: dict[str, Any] = {}
    """Of a checkpoint: the job's config without secrets. Its keys change between releases, so no model's
    meaning may depend on it, and nothing parses it whole."""
    version: int = VERSION

    @property
    def description(self) -> str:
        """Its pass with the hours of data, since passes count from 1 and the hours of folders from 0."""
        start, end = to_datetime(self.pass_.start), self.pass_.end - self.pass_.day_number * MINUTES_PER_DAY
        hours = f"{start:%H:%M} to {end // 60:02}:{end % 60:02} on {start:%Y-%m-%d} ({self.spec.timezone})"
        return f"{self.pass_}, whose latest data is that of {hours}"

    def read_baseline(self) -> Baseline:
        sums = np.array(self.baseline.sums).reshape(-1, 3)
        return Baseline(self.spec.half_lives, self.baseline.passes, sums)


def fresh_folder(kind: Literal["checkpoints", "inference"], pass_: Pass) -> str:
    """A new folder name with a random part, so that a second attempt at a pass overwrites nothing."""
    return f"{kind}/{pass_.day}-{pass_.number:04}-{secrets.token_hex(6)}"


def write_bytes(
    output: Output, folder: str, name: str, data: bytes, *, role: str, shard: int = 0, count: int = 0
) -> FileInfo:
    output.create(f"{folder}/{name}", data)
    return FileInfo(name, len(data), checksum(data), role, int(shard), int(count))


def write_arrays(
    output: Output, folder: str, name: str, arrays: Mapping[str, np.ndarray], **about: Any
) -> FileInfo:
    """`about` is what `write_bytes` takes: the role, and for keys the shard and the count."""
    # safetensors ignores an array's strides, so each array is made contiguous first.
    data = safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()})
    return write_bytes(output, folder, name, data, **about)


def read_bytes(output: Output, folder: str, info: FileInfo) -> bytes:
    return _read_checked(output, f"{folder}/{info.name}", info.checksum, info.size)


def read_arrays(output: Output, manifest: Manifest, info: FileInfo) -> dict[str, np.ndarray]:
    arrays = safetensors.numpy.load(read_bytes(output, manifest.folder, info))
    return upgrade.arrays(manifest.version, info.role, arrays, manifest.spec)


def read_weights(output: Output, manifest: Manifest) -> dict[str, np.ndarray]:
    """A snapshot's dense weights, by their names in the net's state dict."""
    info = next((info for info in manifest.files if info.role == "dense"), None)
    if info is None:
        raise DamageError(f"{output.path(manifest.folder)}: its manifest lists no dense weights")
    arrays = read_arrays(output, manifest, info)
    return {name.removeprefix(WEIGHTS): array for name, array in arrays.items() if name.startswith(WEIGHTS)}


def write_manifest(output: Output, manifest: Manifest) -> Ref:
    """Completes a folder. Once this returns all of it is durable, and a record may name it."""
    stored = msgspec.to_builtins(manifest)
    del stored["folder"]
    # msgspec's own JSON refuses the surrogates by which Python spells a file name that is not UTF-8.
    data = json.dumps(stored).encode()
    output.create(f"{manifest.folder}/{MANIFEST}", data)
    output.sync(manifest.folder)
    return _ref_to(manifest, data)


def read_manifest(output: Output, ref: Ref) -> Manifest:
    return _parse_manifest(output, ref.path, manifest_bytes(output, ref))


def staged_manifest(digest: str) -> str:
    """The name of a manifest that an erasure has written, until it is committed and has replaced the old."""
    return f"manifest-{digest}.json"


def manifest_bytes(output: Output, ref: Ref) -> bytes:
    for name in MANIFEST, staged_manifest(ref.digest):
        with suppress(DamageError):
            return _read_checked(output, f"{ref.path}/{name}", ref.digest)
    return _read_checked(output, f"{ref.path}/{MANIFEST}", ref.digest)  # It may have been replaced just now.


def read_chain(output: Output, ref: Ref) -> list[Manifest]:
    """The manifests of a snapshot and of all that it builds on, from the full one to that of `ref`."""
    chain = [read_manifest(output, ref)]
    while parent := chain[-1].parent:
        chain.append(read_manifest(output, parent))
    return chain[::-1]


def despite_retention(find: Callable[[], T], read: Callable[[T], R]) -> R:
    """Reads what `find` names. If a running job removes that meanwhile, it reads what has replaced it."""
    found = find()
    while True:
        try:
            return read(found)
        except DamageError:
            if found == (found := find()):
                raise


def read_warm_start(url: str, options: Mapping[str, Any] | None, read: Callable[[Output, Ref], R]) -> R:
    """Reads the checkpoint that `locate` finds, also from the output of a job that is running."""
    output, _ = locate(url, options)
    return despite_retention(lambda: locate(url, options)[1], lambda ref: read(output, ref))


def locate(url: str, options: Mapping[str, Any] | None = None) -> tuple[Output, Ref]:
    """The checkpoint that a warm start names: an output's latest, or one folder among its checkpoints."""
    inside = re.fullmatch(rf"(?:(.*)/)?(checkpoints/{FOLDER_NAME.pattern})/*(\?.*)?", url, re.DOTALL)
    output = Output((inside[1] or ".") + (inside[3] or "") if inside else url, options)
    if not inside:
        if checkpoint := Donefile(output).last.checkpoint:
            return output, checkpoint
        raise UserError(
            f"warm_start: {output.url} holds no checkpoint; "
            "name another run's output, or one of the folders in its checkpoints/"
        )
    folder = inside[2]
    if not output.exists(f"{folder}/{MANIFEST}"):
        raise UserError(
            f"warm_start: {output.path(folder)} is not a checkpoint: it has no {MANIFEST}. "
            f"Name another folder, or {output.url} for the latest"
        )
    with suppress(DamageError):  # A user names a folder to recover from a lost or damaged donefile.
        if recorded := Donefile(output).find(folder):
            return output, recorded
    data = output.read(f"{folder}/{MANIFEST}")
    return output, _ref_to(_parse_manifest(output, folder, data), data)


def _ref_to(manifest: Manifest, data: bytes) -> Ref:
    parent = manifest.parent.path if manifest.parent else None
    return Ref(manifest.folder, checksum(data), manifest.pass_, parent)


def _parse_manifest(output: Output, folder: str, data: bytes) -> Manifest:
    path = output.path(f"{folder}/{MANIFEST}")
    try:
        stored = json.loads(data)
        record.refuse_newer(path, stored["version"], VERSION)
        return msgspec.convert(upgrade.manifest(stored) | {"folder": folder}, Manifest, str_keys=True)
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{path} is damaged: it is not a manifest") from None


def _read_checked(output: Output, name: str, expected: str, size: int | None = None) -> bytes:
    try:
        data = output.read(name)
    except FileNotFoundError:
        raise DamageError(f"{output.path(name)} is missing") from None
    if size not in (None, len(data)):
        raise DamageError(f"{output.path(name)} is damaged: it has {len(data)} bytes instead of {size}")
    if checksum(data) != expected:
        raise DamageError(f"{output.path(name)} is damaged: its checksum is not the one that was committed")
    return data
