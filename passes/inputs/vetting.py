"""Looks into a late file before a pass takes it. A stray file in an old partition must not stop the job."""

from contextlib import ExitStack, closing
from pathlib import PurePosixPath
from typing import BinaryIO

import numpy as np

from ps_trainer.data.files import DataFile
from ps_trainer.data.reader import Reader
from ps_trainer.data.sources.source import open_source
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset
from ps_trainer.storage import redact

_TRIED_BYTES = 64 << 10
_PIECE_BYTES = 1 << 20
_MOST_COMPARED = 8
_LEAST_COPY_BYTES = 256  # fewer may be equal by chance
_LINE_ENDS = (b"", b"\n", b"\r\n")


class Vetting:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        # Each pass finds a file that was left out again, and comparing it may read all of it.
        self._repeating: dict[DataFile, str] = {}

    def objection(self, file: DataFile, trained: list[DataFile]) -> str | None:
        """Says why a late file must not be trained. `trained` are the other files of its partition."""
        if self._data.command or self._data.reader or not file.size:  # the user's code may need a worker
            return None
        if file not in self._repeating:
            similar = [each for each in trained if _may_be_copies(file, each)][:_MOST_COMPARED]
            try:
                self._has_rows(file)  # raises if its start cannot be read
                if similar and (text := self._repetition(file, similar)):
                    self._repeating[file] = f"{redact(file.path)} landed late, and {text}"
            except UserError as error:
                return f"{error} (this file landed late, and is left out until it is mended)"
        return self._repeating.get(file)

    def _has_rows(self, file: DataFile) -> bool:
        with closing(Reader(self._data, batch_size=1).peek(Split.whole(file), _TRIED_BYTES)) as rows:
            return next(rows, None) is not None

    def _repetition(self, file: DataFile, trained: list[DataFile]) -> str | None:
        """Compares the decoded contents, and says which rows of the late file were trained already."""
        with ExitStack() as stack:
            late = stack.enter_context(open_source(file, self._data))
            starts = {
                other: _CommonStart(stack.enter_context(open_source(other, self._data)).stream)
                for other in trained
            }
            while undecided := [start for start in starts.values() if not start.is_known]:
                piece = late.stream.read(_PIECE_BYTES)
                for start in undecided:
                    start.extend(piece)
        other, start = max(starts.items(), key=lambda each: (each[1].is_all_of_late, each[1].size))
        if start.is_all_of_late:
            return f"is left out as a copy of {redact(other.path)}"
        if late.table_format:  # tables with different rows begin alike if their first columns are equal
            return None
        beyond_header = start.size - len(late.head.partition(b"\n")[0])
        has_lines = start.lines > 1 and beyond_header >= _LEAST_COPY_BYTES
        if has_lines or (start.is_all_of_trained and self._has_rows(other)):
            return (
                f"its first {start.lines:,} lines are those of {redact(other.path)}, which was trained. "
                "The rest is new, and is not trained until you remove those lines from it, except a header"
            )
        return None


class _CommonStart:
    """Measures how far a trained file equals a late one, whose bytes it is given piece by piece."""

    def __init__(self, trained: BinaryIO) -> None:
        self._trained = trained
        self.size = self.lines = 0
        self.is_known = self.is_all_of_late = self.is_all_of_trained = False

    def extend(self, late: bytes) -> None:
        trained = self._trained.read(_PIECE_BYTES)
        size = min(len(late), len(trained))
        differs = np.frombuffer(late, np.uint8, size) != np.frombuffer(trained, np.uint8, size)
        equal = int(differs.argmax()) if differs.any() else size
        self.size, self.lines = self.size + equal, self.lines + late.count(b"\n", 0, equal)
        if equal < _PIECE_BYTES:
            self.is_known = True
            self.is_all_of_late = late[equal:] in _LINE_ENDS
            self.is_all_of_trained = equal == len(trained)
            # The trained file's last line may have had no line break.
            self.lines += self.is_all_of_trained and late.startswith(_LINE_ENDS[1:], equal)


def _may_be_copies(one: DataFile, other: DataFile) -> bool:
    """They have the same size, or names such as `a.csv` and `a.csv.gz`."""
    first, second = PurePosixPath(one.path), PurePosixPath(other.path)
    same_size = one.size == other.size >= _LEAST_COPY_BYTES
    return same_size or first.stem == second.name or first.name == second.stem
