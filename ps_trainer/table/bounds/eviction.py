"""Evicts keys: by decay and expiry at the end of a day, and by a cap on their number."""

from collections.abc import Callable, Sequence

import numpy as np

from ps_trainer.table.keys import GOLDEN, Keys
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.table import Table, TablePart

IsCold = Callable[[Table, np.ndarray], np.ndarray]


def decay(table: Table, published_from: float) -> None:
    """Multiplies shows and clicks by the table's decay.

    Keys whose score thereby falls below `published_from` count as deleted in the next dump.
    """
    if table.settings.decay == 1:
        return
    for part in table.parts:
        for rows, records in part.scan(changing=True):
            published = table.scores(records) >= published_from
            records["shows"] *= table.settings.decay
            records["clicks"] *= table.settings.decay
            if table.counts_items:
                records["item_shows"] *= table.settings.decay
            fallen = published & (table.scores(records) < published_from)
            if published_from and fallen.any():
                part.changes.deleted[Since.DUMP].append(Keys(records["id"], records["table"]).take(fallen))
            part.changes.marks[rows] |= Since.CHECKPOINT.value


def expire(table: Table, today: int) -> int:
    """Deletes keys that were not seen on the last `expire_days` days, or that score too little."""
    days, min_score = table.settings.expire_days, table.settings.min_score
    evicted = 0
    if days:
        evicted += _evict(table, lambda _, records: records["day"] <= today - days)
    if min_score:
        evicted += _evict(table, lambda _, records: table.scores(records) < min_score)
    return evicted


def leave_room(table: Table) -> None:
    """Frees a quarter of `most_keys` once less than an eighth is free, so that few passes pay for a scan."""
    if table.most_keys and table.key_count > table.most_keys * 7 // 8:
        evict_coldest([table], table.key_count - table.most_keys * 3 // 4)


def evict_coldest(tables: Sequence[Table], count: int) -> int:
    """Deletes the `count` coldest keys across the tables, and any that tie with the last of them."""
    coldest: list[np.ndarray] = []
    for table in tables:
        for _, records in (chunk for part in table.parts for chunk in part.scan()):
            coldest.append(warmth(table, records))
            if sum(map(len, coldest)) > 2 * count:  # the table may be far larger than the memory
                coldest = [_least(coldest, count)]
    limit = _least(coldest, count).max()
    del coldest
    return sum(_evict(table, lambda owner, records: warmth(owner, records) <= limit) for table in tables)


def warmth(table: Table, records: np.ndarray) -> np.ndarray:
    """A number for each key that sorts by the day last seen, then by score, then by a hash of the key.

    The hash breaks ties because row numbers change with a restart.
    """
    # Positive floats sort like their bits.
    score = np.maximum(table.scores(records), 0).astype(np.float32).view(np.uint32) >> 7
    hash_ = (records["id"] * GOLDEN + records["table"]) * GOLDEN >> 40
    return records["day"].astype(np.uint64) << 48 | score.astype(np.uint64) << 24 | hash_


def rows_where(table: Table, part: TablePart, is_cold: IsCold) -> np.ndarray:
    return np.concatenate(
        [np.empty(0, np.int32), *(rows[is_cold(table, each)] for rows, each in part.scan())]
    )


def _least(parts: list[np.ndarray], count: int) -> np.ndarray:
    values = np.concatenate(parts)
    values.partition(count - 1)
    return values[:count].copy()


def _evict(table: Table, is_cold: IsCold) -> int:
    count = 0
    for part in table.parts:
        if len(rows := rows_where(table, part, is_cold)):
            part.delete(rows)
            count += len(rows)
    return count
