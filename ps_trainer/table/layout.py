"""Numbers a job's tables, and groups those that can share their memory."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import xxhash

from ps_trainer.config.embedding import TableSettings
from ps_trainer.spec import TableSpec

S = TypeVar("S", TableSettings, TableSpec)  # a job has all of a table's settings, and serving only its spec


class Group(NamedTuple, Generic[S]):
    """Tables with equal settings. They live in one `Table`, so that 300 of them cost one kernel call."""

    settings: S
    tables: tuple[int, ...]


class Layout(Generic[S]):
    """Numbers the tables by their position in `names`.

    The numbers are valid for one config only, so snapshots store the names.
    """

    def __init__(self, tables: Mapping[str, S]) -> None:
        self.names = tuple(tables)
        members: dict[S, list[int]] = {}
        for number, settings in enumerate(tables.values()):
            members.setdefault(settings, []).append(number)
        self.groups: tuple[Group[S], ...] = tuple(Group(key, tuple(own)) for key, own in members.items())

    def salts(self, seed: int) -> np.ndarray:
        """A random number for each table, which stays the same when features are added or reordered."""
        hashes = [xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode()) for name in self.names]
        return np.array(hashes, np.uint64)
