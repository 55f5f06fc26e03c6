"""The donefile: the list of commits, which is only ever appended to."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from ps_trainer.errors import DamageError
from ps_trainer.store.donefile.appended import AppendedFile
from ps_trainer.store.donefile.lines import DONEFILE, WritePermit
from ps_trainer.store.donefile.objects import RECORDS, RecordObjects
from ps_trainer.store.folders import MANIFEST, find_retained, list_folders
from ps_trainer.store.output import Output
from ps_trainer.store.record import Record, Ref, format_line

__all__ = ["DONEFILE", "Donefile", "Record", "Ref"]

NO_COMMIT_YET = "lease/no-commit-yet"
"""This file exists from a job's first start to its first commit. It proves that no record was lost."""


def uses_objects(output: Output) -> bool:
    """Whether each record is an object. An output keeps that layout even if it is moved to a disk."""
    return not output.disk or output.exists(RECORDS)


class Donefile:
    """Reads and appends records. It checks each line that it reads, and opening it writes nothing.

    A writer opens it after taking the lease, so that it has seen the previous writer's last record.
    """

    def __init__(self, output: Output) -> None:
        self._output = output
        self._lines = RecordObjects(output) if uses_objects(output) else AppendedFile(output)
        if isinstance(self._lines, AppendedFile):
            self._lines.read()
        self._day_ends: dict[
            int, tuple[int, list[Ref]]
        ] = {}  # by `days`: the number of records, and the answer

    @property
    def flaw(self) -> str | None:
        """A description of any damage that was found but does not stop a job."""
        return self._lines.flaw

    @property
    def last(self) -> Record:
        return next(self.newest_first(), Record())

    def newest_first(self) -> Iterator[Record]:
        return self._lines.records.newest_first()

    def checkpoints(self) -> Iterator[Ref]:
        """The whole-pass checkpoints, newest first, without those that a rollback undid."""
        return _not_undone(record.checkpoint for record in self.newest_first())

    def named_dump(self, at: str) -> Ref:
        """The retained dump that a user names as DAY/PASS."""
        dumps = (record.dump for record in self.newest_first() if record.dump)
        return find_retained(self._output, dumps, at, "dump")

    def day_ends(self, days: int) -> list[Ref]:
        """Those of the checkpoints that end one of the last `days` whole days of data.

        A week can have ten thousand records, so a later call reads only those that were added since.
        """
        count, (known, earlier) = len(self._lines.records), self._day_ends.get(days, (0, []))
        added = (record.checkpoint for record in islice(self.newest_first(), max(count - known, 0)))
        found: list[Ref] = []
        for ref in _not_undone(chain(added, earlier)):
            if len(found) == days or (found and ref.pass_.day_number <= found[0].pass_.day_number - days):
                break
            if ref.pass_.ends_day:
                found.append(ref)
        self._day_ends[days] = count, found
        return found

    def find(self, path: str) -> Ref | None:
        """The snapshot that some record names under this path."""
        return self._lines.records.find(path)

    def refresh(self) -> bool:
        """Reads what was appended since the last read, and returns whether the last record changed."""
        before = self._lines.records.last_line
        if isinstance(self._lines, AppendedFile) and uses_objects(self._output):
            self._lines = RecordObjects(self._output)
        self._lines.read()
        return self._lines.records.last_line != before

    def append(self, record: Record, lease: WritePermit) -> Record:
        """Commits a record, and returns it with its number. Its files must be durable already."""
        record = replace(record, sequence=len(self._lines.records) + 1)
        if isinstance(self._lines, AppendedFile) and not self._output.can_append:
            self._lines = RecordObjects(self._output)
            if len(self._lines.records) >= record.sequence:
                raise self._lines.overtaken()
        self._lines.append(format_line(record, self._output.url), lease)
        lease.note_commit()
        if record.rewritten:
            self._day_ends = {}
        return record

    def mend(self) -> None:
        """Repairs an object store's records after a crash. This needs the lease."""
        if isinstance(self._lines, RecordObjects):
            self._lines.mend()

    def refuse_orphans(self) -> None:
        """Raises if there are snapshots but no record: a fresh start would remove a lost donefile's work."""
        output = self._output
        if self._lines.records or output.exists(NO_COMMIT_YET):
            return
        whole = [folder for folder in list_folders(output) if output.exists(f"{folder}/{MANIFEST}")]
        passes = {folder.partition("/")[2].rpartition("-")[0] for folder in whole}
        is_first_commit_torn = self._lines.tail.strip() and len(passes) == 1
        if whole and not is_first_commit_torn:
            raise DamageError(
                f"{self._lines.path} is missing or holds no record, but the output has snapshots such as "
                f"{whole[0]}. Restore the donefile; or start a new output with warm_start set to one of the "
                "checkpoint folders; or, to train from scratch, remove checkpoints/ and inference/"
            )


def _not_undone(newest_first: Iterable[Ref | None]) -> Iterator[Ref]:
    """A checkpoint was undone if a later record names none, or one that ends no later."""
    accepted = None
    for ref in newest_first:
        if ref is None:
            return
        if accepted is None or ref.pass_.end < accepted.pass_.end:
            accepted = ref
            yield ref
