"""Short ways to make tables, push to them and see what they hold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ps_trainer.config import Config
from ps_trainer.table.keys import Keys, Sums, held_by
from ps_trainer.table.rowmap import joined
from ps_trainer.table.shard import Tables


def make_config(
    sparse: Sequence[Any] = ("a", "b"), top: dict[str, Any] | None = None, **embedding: Any
) -> Config:
    data = {"path": "data/%Y%m%d/%H", "label": "click", "sparse": list(sparse)}
    fields = {
        "output": "out",
        "passes": {"days": "20240101+2"},
        "data": data,
        "embedding": {"stats": []} | embedding,
    }
    return Config(**fields | (top or {}))


def make_keys(ids: Any, tables: Any = 0) -> Keys:
    ids = np.array(ids, np.uint64)
    return Keys(ids, np.full(len(ids), tables, np.uint16))


def push(
    servers: Tables | list[Tables], keys: Keys, shows: Any = 1, clicks: Any = 0, day: int = 0, lr: float = 0.1
) -> None:
    """Each key goes to its server and group, with a gradient that depends on its id alone."""
    shows, clicks = np.full(len(keys.ids), shows, np.float32), np.full(len(keys.ids), clicks, np.float32)
    for tables in servers if isinstance(servers, list) else [servers]:
        tables.make_room(len(keys.ids) for _ in tables)
        rates = np.full(len(tables.layout.names), lr, np.float32)
        for group, table in zip(tables.layout.groups, tables, strict=True):
            ours = np.isin(keys.tables, group.tables) & held_by(keys.ids, tables.shard, tables.servers)
            own = keys.take(ours)
            gradients = np.sin(own.ids[:, None] % 1000 + np.arange(table.dim)).astype(np.float32)
            pending = np.stack([shows, clicks, clicks - 0.5], 1)[ours] if tables.half_lives else None
            table.push(own, table.fetch(own), Sums(gradients, shows[ours], clicks[ours], pending), rates, day)


def contents(*servers: Tables) -> dict[tuple[str, int], tuple[Any, ...]]:
    """Shows, clicks, day, and weights with state and stats, by table name and id."""
    found = {}
    for tables in servers:
        for _, records in (chunk for table in tables for part in table.parts for chunk in part.scan()):
            columns = [records[name].tolist() for name in ("table", "id", "shows", "clicks", "day")]
            columns.append(np.hstack([records[name] for name in ("weights", "state", "stats")]).tolist())
            for number, id_, *rest in zip(*columns, strict=True):
                assert (tables.layout.names[number], id_) not in found
                found[tables.layout.names[number], id_] = tuple(rest)
    return found


def fingerprint(*servers: Tables) -> list[int]:
    """Equal where `contents` is, for servers of one config, and much faster for many keys."""
    hashes = []
    for tables in zip(*servers, strict=True):
        if not any(table.key_count for table in tables):
            continue
        records = joined([each for table in tables for part in table.parts for _, each in part.scan()])
        records = records[np.lexsort((records["id"], records["table"]))]
        hashes += [hash(records[name].tobytes()) for name in records.dtype.names]
    return hashes


def ids_in(*servers: Tables) -> set[int]:
    return {id_ for _, id_ in contents(*servers)}
