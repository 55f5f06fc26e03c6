"""Records on a disk: one file that is appended to."""

import os

from ps_trainer.store.donefile.cache import RecordCache
from ps_trainer.store.donefile.lines import DONEFILE, Lines, WritePermit


class AppendedFile(Lines):
    _tail_start = 0

    def read(self) -> None:
        """Reads on from the last intact line, or all of the file if that line is no longer where it was."""
        start, data = self._tail_start, self.output.read_or_empty(DONEFILE, self._tail_start)
        if data == self.tail:
            return
        first, _, rest = data.partition(b"\n")
        if first == self.records.last_line:
            self.records.extend(self.scan(rest, len(self.records)))
        else:
            start, data = 0, self.output.read_or_empty(DONEFILE) if start else data
            lines = self.scan(data, 0)
            if self.records and not lines:
                raise self.lost(len(self.records), "the file was removed or emptied")
            self.records = RecordCache(lines, self._reread)
        at = data.rindex(last) if (last := self.records.last_line) else 0
        self._tail_start, self.tail = start + at, data[at:]

    def append(self, line: bytes, lease: WritePermit) -> None:
        disk, before = self.output.disk, self.records.last_line
        assert disk

        def attempt() -> None:
            # The file is opened before the lease is checked. A job that takes the lease from a stalled writer
            # replaces the file by a copy, so the stalled writer's line lands in a file that has no name.
            with disk.open(DONEFILE, "ab") as file:
                lease.check()
                self.read()
                if self.records.last_line == before:
                    file.write(b"\n" * (self.tail[-1:] not in (b"", b"\n")) + line + b"\n")
                elif self.records.last_line != line:  # An attempt that failed may have written it.
                    raise self.overtaken()
                file.flush()
                os.fsync(file.fileno())

        self.output.request("append to", DONEFILE, attempt)
        if not before:
            self.output.sync("")
        self.read()
        if self.records.last_line != line:
            lease.check()
            raise self.overtaken()

    def _reread(self, count: int) -> list[bytes]:
        lines = self.scan(self.output.read_or_empty(DONEFILE), 0)
        if len(lines) < count:
            raise self.lost(len(lines) + 1, "the file was cut short")
        return lines[:count]
