"""Looks into a late file before a pass takes it. A stray file in an old partition must not stop the job."""

from contextlib import closing
from pathlib import PurePosixPath

from ps_trainer.data.files import DataFile
from ps_trainer.data.reader import Reader
from ps_trainer.data.sources.source import open_source
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset
from ps_trainer.storage import redact

_TRIED_BYTES = 64 << 10
_MOST_COMPARED = 8
_LEAST_COPY_BYTES = 256  # smaller files may be equal by chance


def objection(file: DataFile, trained: list[DataFile], data: Dataset) -> str | None:
    """Says why a late file must not be trained. `trained` are the other files of its partition."""
    if data.command or data.reader or not file.size:  # the user's code may run on the workers alone
        return None
    try:
        with closing(Reader(data, batch_size=1).peek(Split.whole(file), _TRIED_BYTES)) as rows:
            next(rows, None)
        for other in [each for each in trained if _may_be_copies(file, each)][:_MOST_COMPARED]:
            if _head(other, data) == _head(file, data):
                return f"{redact(file.path)} landed late, and is left out as a copy of {redact(other.path)}"
    except UserError as error:
        return f"{error} (this file landed late, and is left out until it is mended)"
    return None


def _may_be_copies(one: DataFile, other: DataFile) -> bool:
    """They have the same size, or names such as `a.csv` and `a.csv.gz`."""
    first, second = PurePosixPath(one.path), PurePosixPath(other.path)
    same_size = one.size == other.size >= _LEAST_COPY_BYTES
    return same_size or first.stem == second.name or first.name == second.stem


def _head(file: DataFile, data: Dataset) -> bytes:
    with open_source(file, data) as source:
        return source.head
