"""Checks the lines of a donefile, and distinguishes a write torn by a crash from damage."""

import logging
from typing import Protocol

from ps_trainer.errors import DamageError, Failure, UserError
from ps_trainer.store.donefile.cache import RecordCache
from ps_trainer.store.output import Output
from ps_trainer.store.record import is_fused, is_torn, may_be_ours, sequence_of

log = logging.getLogger("ps_trainer")

DONEFILE = "donefile.txt"


class WritePermit(Protocol):
    """The methods of the lease that appending a record needs."""

    def check(self) -> None: ...
    def note_commit(self) -> None: ...


class Lines:
    """The base of `AppendedFile` and `RecordObjects`, the two ways of storing records."""

    def __init__(self, output: Output) -> None:
        self.output, self.path = output, output.path(DONEFILE)
        self.records = RecordCache([], lambda _: [])
        self.flaw: str | None = None
        self.tail = b""  # The file's contents from its last intact line on.

    def scan(self, data: bytes, known: int) -> list[bytes]:
        """The intact lines of `data`, which must be the records that follow number `known`."""
        intact: list[bytes] = []
        bad: list[bytes] = []
        for line in data.split(b"\n"):
            sequence, due = sequence_of(line, self.path), known + len(intact) + 1
            if sequence == due:
                intact.append(line)
                bad.clear()
            elif sequence is not None:
                raise self.lost(due, f"record {sequence} stands in its place")
            elif line:
                bad.append(line)
        if not known and not intact and not all(may_be_ours(line, self.output.url) for line in bad):
            raise UserError(
                f"{self.path} was not written by ps-trainer, and is left untouched; choose another output"
            )
        # Crashes in a row leave several torn lines. A bad line of full length was once a commit.
        if not all(map(is_torn, bad[:-1])) or any(map(is_fused, bad)):
            raise self.lost(known + len(intact) + 1, "its line is damaged and is not the last")
        if bad and not is_torn(bad[-1]):
            self.tolerate(f"the last line of {self.path} is damaged, and is ignored")
        return intact

    def tolerate(self, flaw: str) -> None:
        if flaw != self.flaw:
            log.warning("%s", flaw)
        self.flaw = flaw

    def lost(self, sequence: int, evidence: str) -> DamageError:
        return DamageError(
            f"{self.path}: record {sequence} is lost ({evidence}). Restore the file from a copy, "
            "or start a new output with warm_start set to one of this one's checkpoint folders"
        )

    def overtaken(self) -> Failure:
        return Failure(f"another writer changed {self.path} under this job; run the same command again")
