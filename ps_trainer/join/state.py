"""What a join keeps in `OUT/_join`: files that never change, and `progress.json`, whose replacement commits.

The files make up a few tables, each of which has the column `time`, in microseconds since 1970.
"""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from ps_trainer.config.days import format_days
from ps_trainer.data.files import list_files
from ps_trainer.data.sources.opening import open_file
from ps_trainer.errors import DamageError, UserError
from ps_trainer.join.database import EVER, Database, open_database
from ps_trainer.join.settings import JoinConfig
from ps_trainer.storage import redact
from ps_trainer.store.backends.disk import TEMPORARY
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, refuse_newer

FOLDER, _PROGRESS, _FILES = "_join", "progress.json", "files"
_MERGED_AT_ONCE = 8


class StateFile(Struct, frozen=True):
    name: str
    size: int
    rows: int
    first: int  # time
    last: int


class LogPosition(Struct):
    minute: int
    """The start of the first partition that has not been read."""
    files: dict[int, dict[str, int]] = field(default_factory=dict)
    """For each partition that may still get late files: the size of each file that was read, by its name."""


class Progress(Struct):
    version: int
    definition: dict[str, Any]
    """The settings that the state depends on."""
    minute: int
    """The start of the next partition of rows."""
    serial: int = 0
    """The count of all that was read. It numbers each impression and event, in the column `serial`."""
    horizon: int = 0
    """What arrives with an earlier time than this is left out."""
    positions: dict[str, LogPosition] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    """The user's name of each column of the impressions and the tables, by the join's own name for it."""
    tables: dict[str, list[StateFile]] = field(default_factory=dict)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    evidence: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each input, how many of its rows looked for a match since it was last judged, and found one."""
    unpublished: dict[str, str] = field(default_factory=dict)
    """The files of rows of the last commit, each with its name in `OUT`. One that is gone was published."""


class State:
    """`folder` has the files on a local disk. For an output in a store, these are copies."""

    def __init__(self, config: JoinConfig, store: Output, lease: Lease, folder: Path, db: Database) -> None:
        self.db, self._config, self._store, self._lease, self._folder = db, config, store, lease, folder
        self.progress = _read_progress(config, store)
        self._stored = set(store.list(_FILES))
        self._remove_unused()
        for name in filter(TEMPORARY.fullmatch, store.list()):
            store.remove(name)

    def view(self, table: str, required: Sequence[str], first: int = 0, last: int = EVER) -> str:
        """Names the rows of a table with times from `first` to `last`."""
        return self.db.view(self.files(table, first, last), required, first, last)

    def files(self, table: str, first: int = 0, last: int = EVER) -> list[Path]:
        files = self.progress.tables.get(table, ())
        return [self._path_of(each) for each in files if each.first <= last and first <= each.last]

    def new_file(self) -> Path:
        """The place for a file that the next commit is to keep."""
        return self._folder / f"{secrets.token_hex(8)}.parquet"

    def append(self, table: str, query: str, **values: Any) -> None:
        self.db.write(path := self.new_file(), query, **values)
        self.add(table, path)

    def add(self, table: str, path: Path) -> None:
        rows, first, last = self.db.one(
            f"SELECT count(*), min(time), max(time) FROM {self.db.view([path], ())}"
        )
        if rows:
            file = StateFile(path.name, path.stat().st_size, rows, first, last)
            self.progress.tables.setdefault(table, []).append(file)
        else:
            path.unlink()

    def shrink(
        self, table: str, first: int, most_rows: float, keep: Callable[[str], str], **values: Any
    ) -> None:
        """Forgets the files from before `first`, and merges the newest if they are many and alike in size.

        `keep` gives the query for what stays of a view. A row is merged again only once its file has company
        of its own size, so the work for a row grows with the logarithm of the table's size.
        """
        files = [each for each in self.progress.tables.get(table, ()) if each.last >= first]
        self.progress.tables[table], rows, start = files, 0, len(files)
        for at in reversed(range(len(files))):
            if (rows := rows + files[at].rows) <= most_rows and 4 * files[at].rows <= rows:
                start = at
        if len(files) - start >= _MERGED_AT_ONCE:
            self.progress.tables[table] = files[:start]
            self.append(table, keep(self.db.view(map(self._path_of, files[start:]), (), first)), **values)

    def commit(self) -> None:
        for name in self._used() - self._stored:
            if self._store.can_append:
                self._store.sync(f"{_FILES}/{name}")
            else:
                with (
                    (self._folder / name).open("rb") as file,
                    self._store.open_write(f"{_FILES}/{name}") as copy,
                ):
                    shutil.copyfileobj(file, copy)
            self._stored.add(name)
        self._lease.check()
        self._store.write(_PROGRESS, json.dumps(msgspec.to_builtins(self.progress)).encode())
        self._remove_unused()

    def unpublished(self) -> dict[Path, str]:
        """The committed files of rows that may not be in their partitions yet, with their names there."""
        names = self.progress.unpublished
        return {self._local(name): target for name, target in names.items() if name in self._stored}

    def note_published(self) -> None:
        self.progress.unpublished = {}
        self._remove_unused()

    def _used(self) -> set[str]:
        return {each.name for files in self.progress.tables.values() for each in files} | {
            *self.progress.unpublished
        }

    def _remove_unused(self) -> None:
        used = self._used()
        for name in self._stored - used:
            self._store.remove(f"{_FILES}/{name}")
        self._stored &= used
        for name in set(os.listdir(self._folder)) - used:
            (self._folder / name).unlink()

    def _path_of(self, file: StateFile) -> Path:
        if file.name not in self._stored and (self._folder / file.name).exists():
            return self._folder / file.name
        if file.name not in self._stored or (path := self._local(file.name)).stat().st_size != file.size:
            raise _damaged(self._store, f"{_FILES}/{file.name}", "is missing or cut short")
        return path

    def _local(self, name: str) -> Path:
        if not (path := self._folder / name).exists():
            data = self._config.data.to_dataset()
            (file,) = list_files(f"{self._config.out.rstrip('/')}/{FOLDER}/{_FILES}/{name}", data)
            with open_file(file, data) as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        return path


@contextmanager
def open_state(config: JoinConfig) -> Iterator[State]:
    store = Output(f"{config.out.rstrip('/')}/{FOLDER}", config.data.storage_options)
    if not store.exists(_PROGRESS) and any(
        map(str.isdigit, Output(config.out, config.data.storage_options).list())
    ):
        raise UserError(f"out: {redact(config.out)} holds days that `join` did not write; choose another")
    with ExitStack() as stack:
        lease = stack.enter_context(Lease(store, secrets.token_hex(8), os.getpid()))
        root = Path(store.url if store.can_append else stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.rmtree(scratch := root / "scratch", ignore_errors=True)
        for folder in scratch, root / _FILES:
            folder.mkdir(exist_ok=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield State(
            config, store, lease, root / _FILES, stack.enter_context(open_database(scratch, config.memory_mb))
        )


def _read_progress(config: JoinConfig, store: Output) -> Progress:
    definition = _definition(config)
    try:
        stored = json.loads(store.read(_PROGRESS))
        refuse_newer(store.path(_PROGRESS), stored["version"], VERSION)
        progress = msgspec.convert(stored, Progress, str_keys=True)
    except FileNotFoundError:
        return Progress(VERSION, definition, config.span.start)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise _damaged(store, _PROGRESS, "cannot be read") from None
    for key, value in definition.items():
        if (before := progress.definition.get(key)) != value:
            raise UserError(
                f"{key}: the rows in {redact(config.out)} were written with "
                f"{json.dumps(before, ensure_ascii=False)}; go back to that, or choose another `out`"
            )
    return progress


def _definition(config: JoinConfig) -> dict[str, Any]:
    """Paths may change, and so may the way that files are read."""
    meaning = {"__all__": {"name", "keys", "window", "given", "late"}}
    kept: Any = {
        "minutes": True,
        "timezone": True,
        "labels": meaning,
        "history": True,
        "tables": {"__all__": {"keys"}},
    }
    return {
        "days": format_days(config.span.start, config.span.start + 1).partition("..")[0] + "+"
    } | config.model_dump(mode="json", include=kept)


def _damaged(store: Output, name: str, problem: str) -> DamageError:
    return DamageError(f"{store.path(name)} {problem}; restore it, or join the logs again into another `out`")
