"""Commits offsets together with the rows that were read up to them, so that each message lands once.

A commit is one numbered file that holds both. It is created only if it is absent, so of two copies of the
command only one succeeds. Then the commit is published: its rows are copied into their partitions, and the
markers are written. After a kill the next run publishes the last commit again, which changes nothing that is
there already. The highest commit is never removed.
"""

import fcntl
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from posixpath import dirname
from typing import Self

import msgspec

from ps_trainer.data.files import MARKER
from ps_trainer.data.partition.folder import LAYOUT, Layout
from ps_trainer.errors import UserError
from ps_trainer.kafka.readiness import Markers, Span
from ps_trainer.kafka.topic import Position
from ps_trainer.store.backends.disk import TEMPORARY, Disk
from ps_trainer.store.output import Output
from ps_trainer.store.record import VERSION, refuse_newer

FOLDER = "_kafka"
_WRITERS = 8  # threads, since each of a day's 1,440 markers waits for a disk or a store


class CopyState(msgspec.Struct, frozen=True):
    """All that the next run goes on from. It holds neither the brokers' addresses nor any option."""

    topic: str
    layout: Layout
    time_column: str | None
    time_format: str | None
    positions: dict[int, Position] = {}
    markers: Markers = Markers()
    delay: float = 0.0


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class _Commit(_Versioned, frozen=True):
    state: CopyState
    files: dict[str, str]  # their texts, by their paths in the folder
    late_files: dict[str, str]
    spans: list[Span]

    @property
    def markers(self) -> list[str]:
        layout = self.state.layout
        return [
            f"{layout.name(start)}/{MARKER}" for span in self.spans for start in range(*span, layout.minutes)
        ]


class Journal:
    def __init__(self, output: Output) -> None:
        self._output, self._held = output, ExitStack()
        self._number = 0
        self._unfinished: _Commit | None = None
        self.state: CopyState | None = None

    def __enter__(self) -> Self:
        with ExitStack() as self._held:
            if disk := self._output.disk:
                self._output.request("write", "", lambda: self._lock(disk))
            self._recover()
            self._held = self._held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def file_name(self) -> str:
        """The name that the next commit's files must have."""
        return f"kafka-{self._number + 1:08}.jsonl"

    def commit(
        self, state: CopyState, files: dict[str, str], late_files: dict[str, str], spans: list[Span]
    ) -> None:
        """Commits, and publishes all but the late files. `finish` publishes those."""
        self.finish()
        commit, number = _Commit(VERSION, state, files, late_files, spans), self._number + 1
        is_created = self._create(_name(number), msgspec.json.encode(commit))
        # A copy that has fallen far behind can create a commit that the other copy has removed since.
        numbers = self._output.numbered(FOLDER, ".json")
        if not is_created or max(numbers) > number:
            raise self._other_copy()
        self._number, self.state = number, state
        self._publish(commit)
        for old in numbers:
            if old < number:
                self._output.remove(_name(old))

    def finish(self) -> None:
        """Publishes the last commit's late files, and then keeps only its state.

        So a later run brings back no file that the user has moved or deleted.
        """
        if commit := self._unfinished:
            self._create_all((name, text.encode()) for name, text in commit.late_files.items())
            # A late row's partition has no marker yet if it lies before the first one.
            self._create_all((f"{dirname(name)}/{MARKER}", b"") for name in commit.late_files)
            rest = _Commit(VERSION, commit.state, {}, {}, [])
            self._output.write(_name(self._number), msgspec.json.encode(rest))
            self._unfinished = None

    def _publish(self, commit: _Commit) -> None:
        if self._number == 1:
            self._create(LAYOUT, msgspec.json.encode(commit.state.layout))
        self._create_all((name, text.encode()) for name, text in commit.files.items())
        self._create_all((name, b"") for name in commit.markers)
        self._unfinished = commit if commit.files or commit.late_files or commit.spans else None

    def _recover(self) -> None:
        self._number = max(self._output.numbered(FOLDER, ".json"), default=0)
        if not self._number:
            if any(name.isdigit() for name in self._output.list()):
                raise UserError(
                    f"--out: {self._output.url} holds partitions, but no offsets in {FOLDER}/, so messages "
                    "could land twice; choose an empty folder"
                )
            return
        commit = self._read_last()
        if self._output.is_local:  # Elsewhere such a file may be one that another copy is writing.
            for folder in {FOLDER, *map(dirname, [*commit.files, *commit.late_files, *commit.markers])}:
                for name in filter(TEMPORARY.fullmatch, self._output.list(folder)):
                    self._output.remove(f"{folder}/{name}")
        self.state = commit.state
        self._publish(commit)
        self.finish()

    def _read_last(self) -> _Commit:
        path = self._output.path(_name(self._number))
        try:
            content = self._output.read(_name(self._number))
            refuse_newer(path, msgspec.json.decode(content, type=_Versioned).version, VERSION)
            return msgspec.json.decode(content, type=_Commit)
        except FileNotFoundError:
            raise self._other_copy() from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UserError(f"{path} is damaged: {error}; restore it, or choose another --out") from None

    def _create_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        with ThreadPoolExecutor(_WRITERS) as writers:
            list(writers.map(lambda file: self._create(*file), files))

    def _create(self, name: str, content: bytes) -> bool:
        """Makes a file appear whole, unless it is there. A job fails if a file is replaced as it reads it."""
        if not self._output.is_local:
            with suppress(FileExistsError):
                self._output.create(name, content)
                return True
        elif not self._output.exists(name):  # On a disk `create` shows a part, and the lock keeps others out.
            self._output.write(name, content)
            return True
        return False

    def _lock(self, disk: Disk) -> None:
        try:
            file = self._held.enter_context(disk.open(f"{FOLDER}/lock", "ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._other_copy() from None

    def _other_copy(self) -> UserError:
        return UserError(
            f"--out: another `partition` is writing to {self._output.url}; stop it, or choose another folder"
        )


def _name(number: int) -> str:
    return f"{FOLDER}/{number:08}.json"
