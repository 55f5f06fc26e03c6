"""What keeps tables bounded: decay and expiry at the end of a day, and a cap on the keys."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ps_trainer.table.changes import Since
from ps_trainer.table.keys import GOLDEN, Keys
from ps_trainer.table.table import Table

_CHUNK_ROWS = 1 << 15


def decay(table: Table, published_from: float) -> None:
    """Multiplies shows and clicks by the table's decay.

    Keys whose score thereby falls below `published_from` count as deleted in the next dump.
    """
    if table.settings.decay == 1:
        return
    for _, records in _chunks(table):
        published = table.scores(records) >= published_from
        records["shows"] *= table.settings.decay
        records["clicks"] *= table.settings.decay
        fallen = published & (table.scores(records) < published_from)
        if published_from and fallen.any():
            table.changes.deleted[Since.DUMP].append(Keys(records["id"], records["table"]).take(fallen))
    table.changes.marks[: len(table)] |= Since.CHECKPOINT.value


def expire(table: Table, today: int) -> int:
    """Deletes keys that were not seen on the last `expire_days` days, or that score too little."""
    days, min_score = table.settings.expire_days, table.settings.min_score
    evicted = 0
    if days:
        evicted += _evict(table, lambda _, records: records["day"] <= today - days)
    if min_score:
        evicted += _evict(table, lambda _, records: table.scores(records) < min_score)
    return evicted


def evict_coldest(tables: Sequence[Table], count: int) -> int:
    """Deletes the `count` coldest keys across the tables, and any that tie with the last of them."""
    warmth = np.empty(sum(map(len, tables)), np.uint64)
    filled = 0
    for table in tables:
        for start, records in _chunks(table):
            warmth[filled + start : filled + start + len(records)] = _warmth(table, records)
        filled += len(table)
    warmth.partition(count - 1)
    limit = warmth[count - 1]
    del warmth
    return sum(_evict(table, lambda owner, records: _warmth(owner, records) <= limit) for table in tables)


def _warmth(table: Table, records: np.ndarray) -> np.ndarray:
    """A number for each key that sorts by the day last seen, then by score, then by a hash of the key.

    The hash breaks ties because row numbers change with a restart.
    """
    # Positive floats sort like their bits.
    score = np.maximum(table.scores(records), 0).astype(np.float32).view(np.uint32) >> 7
    hash_ = (records["id"] * GOLDEN + records["table"]) * GOLDEN >> 40
    return records["day"].astype(np.uint64) << 48 | score.astype(np.uint64) << 24 | hash_


def _evict(table: Table, is_cold: Callable[[Table, np.ndarray], np.ndarray]) -> int:
    found = [
        (start + np.flatnonzero(is_cold(table, records))).astype(np.int32)
        for start, records in _chunks(table)
    ]
    count = sum(map(len, found))
    if count:
        table.delete(np.concatenate(found))
    return count


def _chunks(table: Table) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(table), _CHUNK_ROWS):
        yield start, table.records[start : start + _CHUNK_ROWS]
