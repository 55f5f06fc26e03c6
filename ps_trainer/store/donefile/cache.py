"""A donefile's records in memory. Old ones that nobody has asked for lately are dropped."""

from collections.abc import Callable, Iterator

from ps_trainer.store.record import Record, Ref, parse_line, rewrites

FORGET_EVERY = 256  # records


class RecordCache:
    def __init__(self, lines: list[bytes], reread: Callable[[int], list[bytes]], before: int = 0) -> None:
        """`lines` are the records after number `before`. `reread(n)` returns older lines, up to number n."""
        self.lines, self._reread = lines, reread
        self._forgotten = before  # the number of records before the first of `lines`
        self._parsed: dict[int, Record] = {}
        self._refs: dict[str, Ref] = {}
        # `_since` is the number of records at the last `_forget`. The other two track the reads since then.
        self._since, self._oldest_read, self._asked = len(self), len(self), set[str]()

    def __len__(self) -> int:
        return self._forgotten + len(self.lines)

    @property
    def last_line(self) -> bytes | None:
        return self.lines[-1] if self.lines else None

    def extend(self, lines: list[bytes]) -> None:
        self.lines += lines
        if any(map(rewrites, lines)):
            self._refs = {}
        if len(self) >= self._since + FORGET_EVERY:
            self._forget()

    def line(self, sequence: int) -> bytes:
        self._oldest_read = min(self._oldest_read, sequence)
        while sequence <= self._forgotten:
            self.lines[:0] = older = self._reread(self._forgotten)
            self._forgotten -= len(older)
        return self.lines[sequence - 1 - self._forgotten]

    def newest_first(self) -> Iterator[Record]:
        """Each snapshot has the digest that the latest erasure gave it."""
        digests: dict[str, str] = {}
        for sequence in range(len(self), 0, -1):
            line = self.line(sequence)
            if sequence not in self._parsed:
                self._parsed[sequence] = parse_line(line)
            if (record := self._parsed[sequence]).rewritten:
                digests = dict(record.rewritten) | digests
            yield record.with_digests(digests) if digests else record

    def find(self, path: str) -> Ref | None:
        self._asked.add(path)
        records = self.newest_first()
        while path not in self._refs and (record := next(records, None)):
            self._refs.update({ref.path: ref for ref in record.refs})
        return self._refs.get(path)

    def _forget(self) -> None:
        """Drops what was not read since the last call.

        Retention and serving look back about equally far each time, so this seldom causes a rereading.
        """
        self._parsed = {number: each for number, each in self._parsed.items() if number >= self._oldest_read}
        self._refs = {path: ref for path, ref in self._refs.items() if path in self._asked}
        if self._oldest_read > 1:
            del self.lines[: self._oldest_read - 1 - self._forgotten]
            self._forgotten = self._oldest_read - 1
        self._since, self._oldest_read, self._asked = len(self), len(self), set()
