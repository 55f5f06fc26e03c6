"""Records in a store that cannot append: each is an object, which is created only if it is absent.

So that reading takes few requests, donefile.txt mirrors the latest records, and the older ones are also kept
in volumes. Neither a commit nor opening then costs more as the job gets older.
"""

from contextlib import suppress

from ps_trainer.errors import DamageError
from ps_trainer.store.donefile.cache import RecordCache
from ps_trainer.store.donefile.lines import DONEFILE, Lines, WritePermit
from ps_trainer.store.output import Output
from ps_trainer.store.record import is_torn, sequence_of

RECORDS, VOLUMES = "records", "volumes"
VOLUME_RECORDS = 100


class RecordObjects(Lines):
    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self._archived = self._mirrored = 0  # The last record in a volume, and the last in the mirror.
        damage = None
        try:
            self._read_mirror()
        except DamageError as error:
            damage = error
        if not self.records and (volumes := output.numbered(VOLUMES, ".txt")):
            self._archived = max(volumes)
            lines = self._volume(self._archived)
            self.records = RecordCache(lines, self._volume, self._archived - len(lines))
        self.read()
        if damage and not self.records:
            raise damage
        if damage:
            self.tolerate(f"{self.path} is damaged; the next run writes it again from {RECORDS}/")
        if self._mirrored and not output.exists(_name(RECORDS, len(self.records) + 2)):
            return
        listed = output.numbered(RECORDS, ".txt")
        self.read()  # A running job may have committed meanwhile.
        if max(listed, default=0) > (due := len(self.records) + 1):
            raise self.lost(due, f"{_name(RECORDS, due)} is missing, and later ones are there")

    def read(self) -> None:
        while line := self._object(len(self.records) + 1):
            self.records.extend([line])

    def append(self, line: bytes, lease: WritePermit) -> None:
        name = _name(RECORDS, len(self.records) + 1)
        lease.check()
        try:
            self.output.create(name, line + b"\n")
        except FileExistsError:
            raise self.overtaken() from None
        self.output.sync(name)
        self.records.extend([line])
        self._write_mirror()

    def mend(self) -> None:
        """Removes a record torn by a crash, and updates the mirror. This needs the lease."""
        due = len(self.records) + 1
        if self.output.exists(_name(RECORDS, due)) and not self._object(due):
            self.output.remove(_name(RECORDS, due))
        self._write_mirror()

    def _read_mirror(self) -> None:
        data = self.output.read_or_empty(DONEFILE)
        before = (sequence_of(data.partition(b"\n")[0], self.path) or 1) - 1
        if before % VOLUME_RECORDS:
            raise self.lost(before, "the file starts after it")
        if lines := self.scan(data, before):
            self.records = RecordCache(lines, self._volume, before)
            self._archived, self._mirrored = before, len(self.records)

    def _write_mirror(self) -> None:
        """The mirror holds from one to two volumes' worth of records, or all if there are fewer."""
        last = len(self.records)
        if self._mirrored == last:
            return
        start = max(last // VOLUME_RECORDS - 1, 0) * VOLUME_RECORDS
        for end in range(self._archived + VOLUME_RECORDS, start + 1, VOLUME_RECORDS):
            self._write(_name(VOLUMES, end), end - VOLUME_RECORDS, end)
            self._archived = end
        self._write(DONEFILE, start, last)
        self._mirrored = last

    def _write(self, name: str, before: int, last: int) -> None:
        lines = (self.records.line(sequence) + b"\n" for sequence in range(before + 1, last + 1))
        self.output.write(name, b"".join(lines))

    def _volume(self, last: int) -> list[bytes]:
        """The lines from the start of a record's volume up to that record."""
        before = (last - 1) // VOLUME_RECORDS * VOLUME_RECORDS
        name, wanted = _name(VOLUMES, before + VOLUME_RECORDS), range(before + 1, last + 1)
        lines = self.output.read_or_empty(name).split(b"\n")[: len(wanted)]
        if [sequence_of(line, self.path) for line in lines] == list(wanted):
            return lines
        lines = [self._object(sequence) for sequence in wanted]
        if not all(lines):
            raise self.lost(wanted[lines.index(b"")], f"it is neither in {name} nor in {RECORDS}/")
        return lines

    def _object(self, sequence: int) -> bytes:
        """A record's line; empty if it is absent, or torn, as a crash can leave it in a mounted folder."""
        with suppress(FileNotFoundError):
            data = self.output.read(_name(RECORDS, sequence))
            if sequence_of(line := data.removesuffix(b"\n"), self.path) == sequence:
                return line
            if line != data or not is_torn(line):
                raise self.lost(sequence, f"{_name(RECORDS, sequence)} is damaged")
        return b""


def _name(folder: str, sequence: int) -> str:
    return f"{folder}/{sequence:010}.txt"
