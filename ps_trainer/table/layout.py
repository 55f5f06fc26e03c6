"""Numbers a job's tables, and groups those that can share their memory."""

from typing import NamedTuple

import numpy as np
import xxhash

from ps_trainer.config import Config
from ps_trainer.config.embedding import TableSettings


class Group(NamedTuple):
    """Tables with equal settings. They live in one `Table`, so that 300 of them cost one kernel call."""

    settings: TableSettings
    tables: tuple[int, ...]


class Layout:
    """Numbers the tables by their position in `names`.

    The numbers hold for one config only, so snapshots store the names.
    """

    def __init__(self, config: Config) -> None:
        self.names = tuple(config.tables)
        members: dict[TableSettings, list[int]] = {}
        for number, settings in enumerate(config.tables.values()):
            members.setdefault(settings, []).append(number)
        self.groups = tuple(Group(settings, tuple(tables)) for settings, tables in members.items())

    def salts(self, seed: int) -> np.ndarray:
        """A random number for each table, which stays the same when features are added or reordered."""
        hashes = [xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode()) for name in self.names]
        return np.array(hashes, np.uint64)
