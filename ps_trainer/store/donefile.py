"""The donefile: the list of commits, which is only ever appended to."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.store.backends.disk import Disk
from ps_trainer.store.folders import MANIFEST, list_folders
from ps_trainer.store.output import Output
from ps_trainer.store.record import Record, Ref, format_line, is_fused, is_torn, may_be_ours, sequence_of
from ps_trainer.store.record_cache import RecordCache

__all__ = ["Donefile", "Record", "Ref"]

log = logging.getLogger("ps_trainer")

DONEFILE = "donefile.txt"
RECORDS = "records"
"""Where a store cannot append, each record is an object in this folder, and the donefile mirrors them."""
NO_COMMIT_YET = "lease/no-commit-yet"
"""This file exists from a job's first start to its first commit. It proves that no record was lost."""


class WritePermit(Protocol):
    """What appending needs of the lease."""

    def check(self) -> None: ...
    def note_commit(self) -> None: ...


class Donefile:
    """Reads and appends records. Opening it checks every line and writes nothing.

    A writer opens it after taking the lease, so that it has seen the previous writer's last record.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self._path = output.path(DONEFILE)
        self._records = RecordCache([], None)
        self._tail = b""  # The file's contents from its last intact line on.
        self._tail_start = 0
        self._mirrored = 0  # How many records an object store's donefile.txt holds.
        self.flaw: str | None = None
        """Damage that was found, and does not keep a job from going on."""
        if output.disk:
            self._read_file()
        else:
            self._read_mirror()

    @property
    def last(self) -> Record:
        return next(self.newest_first(), Record())

    def newest_first(self) -> Iterator[Record]:
        return self._records.newest_first()

    def checkpoints(self) -> Iterator[Ref]:
        """The whole-pass checkpoints, newest first, without those that a rollback undid."""
        accepted = None
        for record in self.newest_first():
            if record.checkpoint is None:
                return
            if accepted is None or record.checkpoint.pass_.end < accepted.pass_.end:
                accepted = record.checkpoint
                yield accepted

    def find(self, path: str) -> Ref | None:
        """The snapshot that some record names under this path."""
        return self._records.find(path)

    def refresh(self) -> bool:
        """Reads what was appended since the last look, and returns whether the last record changed."""
        before = self._records.last_line
        if self._output.disk:
            self._read_file()
        else:
            self._read_objects()
        return self._records.last_line != before

    def append(self, record: Record, lease: WritePermit) -> Record:
        """Commits a record, and returns it with its number. Its files must be durable already."""
        record = replace(record, sequence=len(self._records) + 1)
        line = format_line(record, self._output.url)
        if self._output.disk:
            self._append_to_file(self._output.disk, line, lease)
        else:
            self._append_object(line, lease)
        lease.note_commit()
        return record

    def mend_mirror(self) -> None:
        """Rewrites an object store's donefile.txt if it lags behind the records. This needs the lease."""
        if not self._output.disk and self._mirrored < len(self._records):
            self._output.write(DONEFILE, b"\n".join([*self._records.lines, b""]))
            self._mirrored = len(self._records)

    def refuse_orphans(self) -> None:
        """Raises if there are snapshots but no record: a fresh start would remove a lost donefile's work."""
        output = self._output
        if self._records or output.exists(NO_COMMIT_YET):
            return
        whole = [folder for folder in list_folders(output) if output.exists(f"{folder}/{MANIFEST}")]
        passes = {folder.partition("/")[2].rpartition("-")[0] for folder in whole}
        is_first_commit_torn = self._tail.strip() and len(passes) == 1
        if whole and not is_first_commit_torn:
            raise DamageError(
                f"{self._path} is missing or holds no record, but the output has snapshots such as "
                f"{whole[0]}. Restore the donefile; or start a new output with warm_start set to one of the "
                "checkpoint folders; or, to train from scratch, remove checkpoints/ and inference/"
            )

    # Checking lines

    def _scan(self, data: bytes, known: int) -> list[bytes]:
        """The intact lines of `data`, which must be the records that follow number `known`."""
        intact: list[bytes] = []
        bad: list[bytes] = []
        for line in data.split(b"\n"):
            sequence, due = sequence_of(line, self._path), known + len(intact) + 1
            if sequence == due:
                intact.append(line)
                bad.clear()
            elif sequence is not None:
                raise self._lost(due, f"record {sequence} stands in its place")
            elif line:
                bad.append(line)
        if not known and not intact and not all(may_be_ours(line, self._output.url) for line in bad):
            raise UserError(
                f"{self._path} was not written by ps-trainer, and is left untouched; choose another output"
            )
        # Crashes in a row leave several torn lines. A bad line of full length was once a commit.
        if not all(map(is_torn, bad[:-1])) or any(map(is_fused, bad)):
            raise self._lost(known + len(intact) + 1, "its line is damaged and is not the last")
        if bad and not is_torn(bad[-1]):
            self._tolerate(f"the last line of {self._path} is damaged, and is ignored")
        return intact

    def _tolerate(self, flaw: str) -> None:
        if flaw != self.flaw:
            log.warning("%s", flaw)
        self.flaw = flaw

    def _lost(self, sequence: int, evidence: str) -> DamageError:
        return DamageError(
            f"{self._path}: record {sequence} is lost ({evidence}). Restore the file from a copy, "
            "or start a new output with warm_start set to one of this one's checkpoint folders"
        )

    def _overtaken(self) -> Failure:
        return Failure(f"another writer changed {self._path} under this job; run the same command again")

    # On a disk: one file that is appended to

    def _read_file(self) -> None:
        """Reads on from the last intact line, or all of the file if that line is no longer where it was."""
        start, data = self._tail_start, self._output.read_or_empty(DONEFILE, self._tail_start)
        if data == self._tail:
            return
        first, _, rest = data.partition(b"\n")
        if first == self._records.last_line:
            self._records.extend(self._scan(rest, len(self._records)))
        else:
            start, data = 0, self._output.read_or_empty(DONEFILE) if start else data
            lines = self._scan(data, 0)
            if self._records and not lines:
                raise self._lost(len(self._records), "the file was removed or emptied")
            self._records = RecordCache(lines, self._reread)
        at = data.rindex(last) if (last := self._records.last_line) else 0
        self._tail_start, self._tail = start + at, data[at:]

    def _reread(self, count: int) -> list[bytes]:
        lines = self._scan(self._output.read_or_empty(DONEFILE), 0)
        if len(lines) < count:
            raise self._lost(len(lines) + 1, "the file was cut short")
        return lines[:count]

    def _append_to_file(self, disk: Disk, line: bytes, lease: WritePermit) -> None:
        # The file is opened before the lease is checked. A job that takes the lease from a stalled writer
        # replaces the file by a copy, so the stalled writer's line lands in a file that has no name.
        with self._output.explaining("append to", DONEFILE), disk.open(DONEFILE, "ab") as file:
            lease.check()
            if self.refresh():
                raise self._overtaken()
            lacks_newline = self._tail[-1:] not in (b"", b"\n")
            file.write(b"\n" * lacks_newline + line + b"\n")
            file.flush()
            os.fsync(file.fileno())
        if not self._records:
            self._output.sync("")
        self.refresh()
        if self._records.last_line != line:
            lease.check()
            raise self._overtaken()

    # On an object store: one object for each record, created only if absent

    def _read_mirror(self) -> None:
        """Reads the mirror and then only the record objects after it, which takes few requests."""
        damage = None
        try:
            lines = self._scan(self._output.read_or_empty(DONEFILE), 0)
            self._records = RecordCache(lines, None)  # It keeps all lines, to rewrite the mirror from.
        except DamageError as error:
            damage = error
        self._mirrored = len(self._records)
        self._read_objects()
        if damage and not self._records:
            raise damage
        if damage:
            self._tolerate(f"{self._path} is damaged; the next run writes it again from {RECORDS}/")
        known = len(self._records)
        if self._mirrored == known > 0 and not self._output.exists(_object_name(known + 2)):
            return
        listed = self._output.numbered(RECORDS, ".txt")
        self._read_objects()  # A running job may have committed meanwhile.
        if max(listed, default=0) > len(self._records):
            due = len(self._records) + 1
            raise self._lost(due, f"{_object_name(due)} is missing, and later ones are there")

    def _read_objects(self) -> None:
        while True:
            due = len(self._records) + 1
            try:
                line = self._output.read(_object_name(due)).removesuffix(b"\n")
            except FileNotFoundError:
                return
            if sequence_of(line, self._path) != due:
                raise self._lost(due, f"{_object_name(due)} is damaged")
            self._records.extend([line])

    def _append_object(self, line: bytes, lease: WritePermit) -> None:
        lease.check()
        try:
            self._output.create(_object_name(len(self._records) + 1), line + b"\n")
        except FileExistsError:
            raise self._overtaken() from None
        self._records.extend([line])
        self.mend_mirror()


def _object_name(sequence: int) -> str:
    return f"{RECORDS}/{sequence:010}.txt"
