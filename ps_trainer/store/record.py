"""A commit, and the line of the donefile that holds it.

The field names of a `Record` and a `Ref` are the keys of the line's JSON. A pass or a skip is a list there.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import msgspec
import xxhash

from ps_trainer.clock import Pass
from ps_trainer.errors import UserError

VERSION = 3
"""The version of the format of all that an output stores."""

_HEAD = re.compile(rb'\t\{"version":(\d+),(?:"sequence":(\d+),)?')
_TORN = re.compile(rb"\d{0,8}|\d{8}(\t[^\t]*){1,5}|\d{8}(\t[^\t]*){5}\t[0-9a-f]{0,15}")
_START = re.compile(rb'\d{0,8}|\d{8}\t\d*(\t(?P<path>[^\t]*)(?P<rest>(\t\d*){0,2}(\t(\{["\w:]*)?)?))?')
_SEPARATORS = str.maketrans({"\t": "%09", "\n": "%0A", "\r": "%0D"})


class Ref(msgspec.Struct, frozen=True, rename={"pass_": "pass"}):
    """A checkpoint or a dump, as a record names it."""

    path: str
    """Its folder, relative to the output."""
    digest: str
    """The checksum of its manifest."""
    pass_: Pass
    """The last pass that it holds. For a provisional checkpoint, the pass under way."""
    parent: str | None = None
    """The path of the snapshot that it builds on."""


class Skip(NamedTuple):
    """The minutes [start, end) are left out of training."""

    start: int
    end: int
    reason: str
    lr_factor: float = 1.0
    """All learning rates are multiplied by this from there on."""
    late_files: tuple[str, ...] = ()
    """The files of earlier partitions that were trained in these minutes, and are left out with them."""


@dataclass(frozen=True, slots=True)
class Record:
    """A commit. It repeats every current pointer, so the last record alone says where a job stands."""

    sequence: int = 0
    """Counts from 1. Zero stands for no commit yet."""
    kind: Literal["pass", "provisional", "abandon", "rollback", "erase"] = "pass"
    day: str = ""
    through: Pass | None = None
    """The last whole pass that it covers."""
    base_key: int = 0
    """Changes with each base dump."""
    checkpoint: Ref | None = None
    """The latest whole-pass checkpoint."""
    provisional: Ref | None = None
    """A later checkpoint, from within a pass."""
    dump: Ref | None = None
    best: Ref | None = None
    """The checkpoint that did best on held-out data."""
    skips: tuple[Skip, ...] = ()
    lr_factor: float = 1.0
    rollbacks: int = 0
    """How many times the guard has rolled back since the last healthy pass."""
    reason: str | None = None
    rewritten: tuple[tuple[str, str], ...] = ()
    """The paths and new digests of the snapshots that this record's erasure has changed.

    They hold for all earlier records too. The donefile applies them as it reads, and leaves this empty.
    """

    @property
    def refs(self) -> list[Ref]:
        return [ref for ref in (self.checkpoint, self.provisional, self.dump, self.best) if ref]

    def with_digests(self, digests: Mapping[str, str]) -> "Record":
        """Gives the snapshots at these paths other digests."""
        refs: dict[str, Any] = {
            name: msgspec.structs.replace(ref, digest=digests[ref.path])
            for name in ("checkpoint", "provisional", "dump", "best")
            if (ref := getattr(self, name)) and ref.path in digests
        }
        return replace(self, rewritten=(), **refs)

    def next_base_key(self, now: float) -> int:
        """The key for a new base dump: the Unix time, or one above the last key if that is greater."""
        return max(self.base_key + 1, int(now))

    def best_up_to(self, checkpoint: Ref | None) -> Ref | None:
        """The best checkpoint, unless going back to `checkpoint` undoes it."""
        return self.best if self.best and checkpoint and self.best.pass_.end <= checkpoint.pass_.end else None


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def refuse_newer(path: str, version: int, known: int) -> None:
    if version > known:
        raise UserError(
            f"{path} has format version {version}, and this ps-trainer reads up to version {known}; "
            "upgrade ps-trainer"
        )


def format_line(record: Record, output_url: str) -> bytes:
    """A record's seven fields, without a newline.

    The absolute path in the third is for other programs. The trainer reads the relative paths in the JSON.
    """

    def number_in_day(pass_: Pass | None) -> int:
        return pass_.number if pass_ and pass_.day == record.day else 0

    details = {"version": VERSION} | msgspec.to_builtins(record)
    del details["day"], details["base_key"]  # these have fields of their own
    details["skips"] = [skip if skip.late_files else skip[:-1] for skip in record.skips]
    if not record.rewritten:
        del details["rewritten"]
    checkpoint = record.checkpoint
    fields = (
        record.day,
        record.base_key,
        f"{output_url}/{checkpoint.path}".translate(_SEPARATORS) if checkpoint else "",
        number_in_day(checkpoint.pass_ if checkpoint else None),
        number_in_day(record.through),
        json.dumps(details, separators=(",", ":")),
    )
    body = os.fsencode("\t".join(map(str, fields)))
    return body + b"\t" + checksum(body).encode()


def sequence_of(line: bytes, path: str) -> int | None:
    """A line's sequence number, or None if the line is bad. This is quick, since it parses no JSON."""
    if not (head := _HEAD.search(line)):
        return None
    # The version is checked first, since a later version may compute the checksum differently.
    refuse_newer(path, int(head[1]), VERSION)
    body, _, stated = line.rpartition(b"\t")
    return int(head[2]) if head[2] and checksum(body).encode() == stated else None


def parse_line(line: bytes) -> Record:
    """Reads a line that `sequence_of` has found intact."""
    day, base_key, _, _, _, text, _ = line.split(b"\t")
    return msgspec.convert(json.loads(text) | {"day": day.decode(), "base_key": int(base_key)}, Record)


def rewrites(line: bytes) -> bool:
    """Whether a record gives snapshots new digests. This is quick, since it parses no JSON."""
    return b'"rewritten":' in line


def is_torn(line: bytes) -> bool:
    """Whether a bad line lacks its end, as a crash leaves it, rather than being damaged within."""
    return bool(_TORN.fullmatch(line.rstrip(b"\0")))


def is_fused(line: bytes) -> bool:
    """Whether a bad line is several records that lost the newline between them."""
    return len(_HEAD.findall(line)) > 1


def may_be_ours(line: bytes, output_url: str) -> bool:
    """Whether a bad line may be a whole or partial record that this trainer wrote into that output."""
    if _HEAD.search(line):
        return True
    start = _START.fullmatch(line.rstrip(b"\0"))
    if not start:
        return False
    path, ours = start["path"] or b"", os.fsencode(f"{output_url}/checkpoints/".translate(_SEPARATORS))
    if path and start["rest"]:
        return bool(re.search(rb"/checkpoints/\d{8}-\d{4}-[0-9a-f]+$", path))
    return ours.startswith(path) or path.startswith(ours)
