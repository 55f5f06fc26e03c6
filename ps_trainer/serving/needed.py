"""Lets a command hold only those keys of a large dump that its own rows look up.

The command reads its rows twice: before the dump is loaded, to note their keys, and then to score them.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ps_trainer.errors import UserError
from ps_trainer.spec import PAIR_TABLE
from ps_trainer.store.rows import KEYS
from ps_trainer.store.snapshot import Manifest
from ps_trainer.table.index import ABSENT
from ps_trainer.table.keys import Keys
from ps_trainer.table.layout import Layout
from ps_trainer.table.rowmap import Memory, RowMap

log = logging.getLogger("ps_trainer")

_LARGE_BYTES = 256 << 20


def is_large(chain: list[Manifest]) -> bool:
    """Whether a base and its deltas hold too many keys to put them all in memory unasked."""
    return sum(info.size for each in chain for info in each.files if info.role == KEYS) > _LARGE_BYTES


class NeededKeys:
    """A set of keys that includes all pairs.

    Stand-ins and shuffled features make pairs that no row has, and a job keeps at most `MOST_PAIR_KEYS`.
    """

    def __init__(self, layout: Layout, memory: Memory) -> None:
        self._is_of_pairs = np.array([name == PAIR_TABLE for name in layout.names], bool)
        self._added = RowMap(1, memory=memory)

    def add(self, keys: Keys) -> int:
        """Returns how many keys the set then has, other than pairs."""
        self._added.insert(keys.take(~self._is_of_pairs[keys.tables]))
        return len(self._added)

    def includes(self, keys: Keys) -> np.ndarray:
        return self._is_of_pairs[keys.tables] | (self._added.find(keys) != ABSENT)

    def require(self, looked_up: list[Keys]) -> None:
        """A key that was not loaded would be taken for an unknown id, and its row would get a wrong score."""
        if not all(self.includes(keys).all() for keys in looked_up):
            raise UserError(
                "the rows changed between two readings, which a large dump needs. Use a copy of files that "
                "are still being written, and a data.reader or data.command that always gives the same rows"
            )


def find_needed(chain: list[Manifest], looked_up: Iterable[Keys], memory: Memory) -> NeededKeys | None:
    """None once they are half as many as the stored keys, since noting more would save little memory."""
    stored = sum(info.count for each in chain for info in each.files if info.role == KEYS)
    needed = NeededKeys(Layout(chain[-1].spec.tables), memory)
    with _without_warnings():
        return None if any(2 * needed.add(keys) >= stored for keys in looked_up) else needed


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The second reading gives the same warnings about the rows. Only those of an outage cannot wait."""
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.module == "outages"

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)
