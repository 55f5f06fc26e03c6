"""The folder that `partition` writes. A later cut adds files to it, and never changes one that is there."""

import fcntl
import filecmp
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime, to_minute
from ps_trainer.data.files import DEFAULTS, MARKER, DataFile, list_files
from ps_trainer.errors import UserError
from ps_trainer.storage import open_url, redact

LAYOUT, REJECTED = "_partitions.json", "_rejected"
_PART = re.compile(r"part-(\d+)\..*")
_T = TypeVar("_T")


class Layout(msgspec.Struct, frozen=True):
    """The folder keeps it under these field names, for later cuts and for `init`."""

    minutes: int = 60
    timezone: str = "UTC"

    @property
    def template(self) -> str:
        if self.minutes == MINUTES_PER_DAY:
            return "%Y%m%d"
        return "%Y%m%d/%H%M" if self.minutes % 60 else "%Y%m%d/%H"

    def name(self, start: int) -> str:
        return to_datetime(start).strftime(self.template)

    def refuse_other(self, wanted: "Layout", folder: str) -> None:
        if wanted != self:
            raise UserError(
                f"--out: {folder} was cut with --minutes {self.minutes} --timezone {self.timezone}; "
                "leave these options out, or choose another folder"
            )


def rejected_name(minute: int) -> str:
    return f"{REJECTED}/{to_datetime(minute):%Y%m%d}"


def read_layout(folder: str, options: Mapping[str, Any] | None = None) -> Layout | None:
    return read_note(f"{folder.rstrip('/')}/{LAYOUT}", Layout, options)


def read_note(url: str, kind: type[_T], options: Mapping[str, Any] | None = None) -> _T | None:
    """Reads a file in which the writer of some partitions describes them, if there is one."""
    system, path = open_url(url, options)
    try:
        return msgspec.json.decode(system.cat_file(path), type=kind)
    except OSError:
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{redact(url)} is damaged: {error}; mend or remove it") from None


class PartitionFolder:
    def __init__(self, root: Path, layout: Layout) -> None:
        self._root, self.layout = root, layout

    def path(self, start: int) -> Path:
        return self._root / self.layout.name(start)

    def rejected(self, start: int) -> Path:
        return self._root / rejected_name(start)

    def files(self, start: int) -> list[DataFile]:
        return list_files(str(self.path(start)), DEFAULTS) if self.path(start).exists() else []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for any other cut into this folder, since both would take the same rows for new."""
        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network filesystems lock no folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._refuse_other_layout()
            yield
        finally:
            os.close(descriptor)

    def write_layout(self) -> None:
        (temporary := self._root / f".{LAYOUT}.tmp").write_bytes(msgspec.json.encode(self.layout))
        temporary.replace(self._root / LAYOUT)

    def to_mark(self, starts: range) -> list[int]:
        """The partitions that a cut of these makes ready. A day is whole once a later one has begun."""
        days, step = self._days(), self.layout.minutes
        last_day = starts[-1] - starts[-1] % MINUTES_PER_DAY
        end = last_day + MINUTES_PER_DAY if days and days[-1] > last_day else starts.stop
        begun = days[-1:] if days and days[-1] < starts.start else []
        rest = [start for day in begun for start in range(day, day + MINUTES_PER_DAY, step)]
        return [*(start for start in rest if not self.path(start).exists()), *range(starts.start, end, step)]

    def add(self, start: int, staged: Path) -> bool:
        """Moves in a folder's files, and marks the partition. True if it was ready, and has got files."""
        target = self.path(start)
        staged.mkdir(exist_ok=True)
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            (staged / MARKER).touch()
            staged.rename(target)
            return False
        files = sorted(staged.iterdir())
        _move_into(target, files)
        if (target / MARKER).exists():
            return bool(files)
        (target / MARKER).touch()
        return False

    def add_rejected(self, start: int, staged: Path) -> None:
        (target := self.rejected(start)).mkdir(parents=True, exist_ok=True)
        old = list(target.iterdir())
        new = [file for file in staged.iterdir() if not any(filecmp.cmp(file, each, False) for each in old)]
        _move_into(target, sorted(new))

    def _days(self) -> list[int]:
        days = []
        for folder in self._root.glob("[0-9]" * 8):
            with suppress(ValueError):  # digits that are no date
                days.append(to_minute(datetime.strptime(folder.name, "%Y%m%d")))
        return sorted(days)

    def _refuse_other_layout(self) -> None:
        days, before = self._days(), read_layout(str(self._root))
        if days and before:
            before.refuse_other(self.layout, str(self._root))
        if days and not before and not self.path(days[-1]).joinpath(MARKER).exists():
            raise UserError(
                f"--out: {self._root} holds days that were not cut into {self.layout.template}; "
                "give the --minutes that they were cut with, or choose another folder"
            )


def _move_into(folder: Path, files: list[Path]) -> None:
    taken = (int(match[1]) for name in os.listdir(folder) if (match := _PART.fullmatch(name)))
    for number, file in enumerate(files, max(taken, default=-1) + 1):
        file.rename(folder / f"part-{number:05}{file.suffix}")
