"""The keys of a checkpoint or dump: files of named columns, written and read a chunk at a time.

A snapshot's deletions apply before its keys, since a key may have been deleted and then created again.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ps_trainer.config.data import SparseFeature
from ps_trainer.config.embedding import FLOAT16_MAX, EmbeddingSettings, SparseOptimizer, TableSettings
from ps_trainer.config.passes import DumpSettings
from ps_trainer.errors import UserError
from ps_trainer.spec import ModelSpec
from ps_trainer.storage import redact
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import FileInfo, Manifest, read_arrays, write_arrays
from ps_trainer.table.distinct import distinct
from ps_trainer.table.halves import to_nearest
from ps_trainer.table.keys import Keys, held_by
from ps_trainer.table.layout import Layout
from ps_trainer.table.saving.changes import Since
from ps_trainer.table.shard import Captured, Tables
from ps_trainer.table.stats import PENDING, carry_over
from ps_trainer.table.table import Table

KeyColumns = dict[str, np.ndarray]

KEYS, DELETED, ADMISSION = "keys", "deleted", "admission"  # the roles of the files
_COUNTERS = ("day", "shows", "clicks")
_CHECKPOINT_COLUMNS = ("id", "table", *_COUNTERS, "weights", "state", "stats")
_DUMP_COLUMNS = ("id", "table", "weights")
_DELETED_PER_FILE = 1 << 20
_RESTORED_AT_ONCE = 1 << 14


class StoredKeys(NamedTuple):
    """Stored keys of one group, with their tables numbered as the reader's layout numbers them."""

    group: int
    keys: Keys
    columns: KeyColumns  # empty if the keys were deleted
    optimizer: str  # whose state the column `state` holds
    half_lives: tuple[float, ...]  # of the column `stats`, which is there only if there are any

    def take(self, which: np.ndarray | slice) -> "StoredKeys":
        columns = {name: column[which] for name, column in self.columns.items()}
        return self._replace(keys=self.keys.take(which), columns=columns)


def write_checkpoint_rows(output: Output, folder: str, captured: Captured) -> list[FileInfo]:
    tables = captured.tables
    files = _write(output, folder, tables, KEYS, _live_keys(captured))
    files += _write(output, folder, tables, DELETED, _deleted_keys(captured))
    if tables.admission:
        depth = np.array([tables.admission.depth])
        for number, (blocks, counters) in enumerate(captured.admission):
            arrays = {"depth": depth, "block": blocks, "counters": counters}
            name = _name(ADMISSION, tables.shard, number)
            files.append(write_arrays(output, folder, name, arrays, role=ADMISSION, shard=tables.shard))
    return files


def write_dump_rows(
    output: Output, folder: str, captured: Captured, settings: DumpSettings
) -> list[FileInfo]:
    published = ((table, _published(table, columns, settings)) for table, columns in _live_keys(captured))
    files = _write(output, folder, captured.tables, KEYS, published)
    return files + _write(output, folder, captured.tables, DELETED, _deleted_keys(captured))


def tables_for(spec: ModelSpec, names: Iterable[str], *share: int, **memory: Any) -> Tables:
    """Empty tables that a checkpoint can be loaded into outside a job, to be read and not trained.

    `share` is a server's number and the number of servers. `memory` holds `memory_mb` and `spill_path`.
    """
    tables = {}
    for name in names:
        stored = spec.tables[name]
        optimizer = SparseOptimizer.model_validate({"name": stored.optimizer}).with_defaults()
        tables[name] = TableSettings.model_construct(
            dim=stored.dim, dtype=stored.dtype, optimizer=optimizer, click_weight=stored.click_weight
        )
    return Tables(
        tables, EmbeddingSettings.model_construct(**memory), spec.half_lives, *share, may_spill=True
    )


def load_rows(
    output: Output,
    chain: list[Manifest],
    tables: Tables,
    reset: Collection[str] = (),
    relabelled: bool = False,
) -> int:
    """Fills empty tables with their share of a checkpoint, and returns how many keys they then hold.

    The tables in `reset` stay empty. With `relabelled`, the keys' stats and clicks start at zero.
    Nothing counts as changed afterwards. So the next checkpoint has to be full if the tables' settings are
    not the chain's, and the next dump has to be a base unless the last one has these very weights.
    """
    for manifest in chain:
        for chunk in read_keys(output, manifest, tables.layout, tables.shard, tables.servers, reset):
            if relabelled and chunk.columns:
                chunk = chunk._replace(
                    half_lives=(), columns=chunk.columns | {"clicks": 0 * chunk.columns["clicks"]}
                )
            _restore_in_parts(tables, _with_half_lives(chunk, tables.half_lives, chain[-1].baseline.passes))
        if tables.admission:
            for info in _files(manifest, ADMISSION, tables.shard, tables.servers):
                arrays = read_arrays(output, manifest, info)
                if arrays["depth"][0] == tables.admission.depth:  # else `admission_mb` changed: start over
                    tables.admission.restore(arrays["block"], arrays["counters"])
    return len(tables)


def load_pretrained(
    tables: Tables, feature: SparseFeature, storage_options: dict[str, Any], day: int, ids_by_value: bool
) -> None:
    """Fills a feature's empty table with this server's share of its `init_from`, as if seen on that day."""
    from ps_trainer.data.pretrained import read_vectors  # only such jobs need to load pyarrow

    number, expected = tables.layout.names.index(feature.table_name), len(tables)
    group = next(at for at, each in enumerate(tables.layout.groups) if number in each.tables)
    for ids, vectors in read_vectors(feature, tables[group].dim, storage_options, ids_by_value):
        if tables[group].settings.dtype == "float16" and np.abs(vectors).max(initial=0) > FLOAT16_MAX:
            raise UserError(
                f"data.sparse[{feature.name}].init_from: its vectors have numbers beyond {FLOAT16_MAX}, "
                "which float16 cannot hold; give the feature `dtype: float32`"
            )
        ours = held_by(ids, tables.shard, tables.servers)
        keys = Keys(ids[ours], np.full(count := int(ours.sum()), number, np.uint16))
        columns = {
            "weights": vectors[ours],
            "day": np.full(count, day),
            "shows": np.zeros(count),
            "clicks": np.zeros(count),
        }
        _restore_in_parts(tables, StoredKeys(group, keys, columns, "", ()))
        if len(tables) != (expected := expected + count):
            raise UserError(
                f"data.sparse[{feature.name}].init_from: {redact(feature.init_from or '')} has some ids "
                "twice; keep one vector for each"
            )


def read_keys(
    output: Output,
    manifest: Manifest,
    layout: Layout,
    shard: int = 0,
    servers: int = 1,
    skip: Collection[str] = (),
) -> Iterator[StoredKeys]:
    """One server's share of a snapshot, in the order to apply it. Tables not in `layout` are skipped."""
    numbers = {name: number for number, name in enumerate(layout.names)}
    group_of = {layout.names[table]: at for at, group in enumerate(layout.groups) for table in group.tables}
    for info in _files(manifest, DELETED, shard, servers) + _files(manifest, KEYS, shard, servers):
        columns = read_arrays(output, manifest, info)
        about = json.loads(columns.pop("about").tobytes())
        half_lives = tuple(map(float, about["half_lives"]))
        ids, stored_tables = columns.pop("id"), columns.pop("table")
        keys = Keys(
            ids, np.array([numbers.get(name, 0) for name in about["tables"]], np.uint16)[stored_tables]
        )
        groups = np.array(
            [-1 if name in skip else group_of.get(name, -1) for name in about["tables"]], np.int32
        )[stored_tables]
        if servers not in (1, manifest.servers):
            groups[~held_by(ids, shard, servers)] = -1
        for group, (settings, _) in enumerate(layout.groups):
            ours = groups == group
            if not ours.any():
                continue
            which = slice(None) if ours.all() else np.flatnonzero(ours)
            own = {name: column[which] for name, column in columns.items()}
            chunk = StoredKeys(group, keys.take(which), own, about["optimizer"], half_lives)
            if columns and (dim := columns["weights"].shape[1]) != settings.dim:
                raise UserError(
                    f'table "{layout.names[chunk.keys.tables[0]]}" has dim {dim} in {manifest.folder} and '
                    f"{settings.dim} in the config: set it back, or give the table another name"
                )
            yield chunk


def _with_half_lives(chunk: StoredKeys, half_lives: tuple[float, ...], passes: float) -> StoredKeys:
    if not (chunk.columns and chunk.half_lives and half_lives):
        return chunk._replace(half_lives=())
    stats = carry_over(chunk.columns["stats"], chunk.half_lives, half_lives, passes)
    return chunk._replace(columns=chunk.columns | {"stats": stats}, half_lives=half_lives)


def _restore_in_parts(tables: Tables, chunk: StoredKeys) -> None:
    for start in range(0, len(chunk.keys.ids), _RESTORED_AT_ONCE):
        part = chunk.take(slice(start, start + _RESTORED_AT_ONCE))
        tables.make_room(len(part.keys.ids) * (at == part.group) for at in range(len(tables.layout.groups)))
        _restore(tables[part.group], part)


def _restore(table: Table, chunk: StoredKeys) -> None:
    if len(table.parts) > 1:  # an earlier snapshot's row of a key may be on the disk by now
        table.fetch(Keys(*distinct(*chunk.keys)[:2]))
    if not chunk.columns:
        table.discard(chunk.keys)
        for deleted in table.changes.deleted.values():
            deleted.clear()
        return
    rows = table.insert(chunk.keys)
    records = table.records
    for name in _COUNTERS:
        records[name][rows] = chunk.columns[name]
    if table.counts_items:  # a checkpoint without that column has only the shows to go by
        records["item_shows"][rows] = chunk.columns.get("item_shows", chunk.columns["shows"])
    same_optimizer = chunk.optimizer == table.settings.optimizer.name
    records["weights"][rows] = _as_type(chunk.columns["weights"], table.settings.dtype)
    records["state"][rows] = chunk.columns["state"] if same_optimizer else table.optimizer.fresh_state
    if chunk.half_lives:
        stats = records["stats"][rows] = chunk.columns["stats"]
        table.changes.marks[rows] = np.where(stats[:, -PENDING] != 0, Since.PASS.value, 0)
    else:
        records["stats"][rows] = 0


def _live_keys(captured: Captured) -> Iterator[tuple[Table, KeyColumns]]:
    """The keys in chunks that each make one file."""
    # Writing holds up to five copies of a chunk, which must stay below a fifth of the tables' memory.
    chunk_bytes = min(max(captured.nbytes // 32, 1 << 20), 32 << 20)
    for table, captures in zip(captured.tables, captured.rows, strict=True):
        limit = max(chunk_bytes // table.row_type.itemsize, 64)
        for records in (records for capture in captures for records in capture.chunks(limit)):
            names = _CHECKPOINT_COLUMNS + ("item_shows",) * table.counts_items
            yield table, {name: records[name] for name in names}


def _as_type(weights: np.ndarray, dtype: str) -> np.ndarray:
    return to_nearest(weights) if dtype == "float16" else weights.astype(dtype, copy=False)


def _published(table: Table, columns: KeyColumns, settings: DumpSettings) -> KeyColumns:
    """What a dump holds of these keys: the weights and counts of those that reach `dump.min_score`."""
    which = table.scores(columns) >= settings.min_score if settings.min_score else slice(None)
    published = {name: columns[name][which] for name in _DUMP_COLUMNS}
    published["stats"] = columns["stats"][which, : table.count_width]
    published["weights"] = _as_type(published["weights"], settings.dtype)
    return published


def _deleted_keys(captured: Captured) -> Iterator[tuple[Table, KeyColumns]]:
    for table, deleted in zip(captured.tables, captured.deleted, strict=True):
        if deleted:
            keys = Keys(*map(np.concatenate, zip(*deleted, strict=True)))
            for start in range(0, len(keys.ids), _DELETED_PER_FILE):
                part = keys.take(slice(start, start + _DELETED_PER_FILE))
                yield table, {"id": part.ids, "table": part.tables}


def _write(
    output: Output, folder: str, tables: Tables, role: str, chunks: Iterable[tuple[Table, KeyColumns]]
) -> list[FileInfo]:
    files: list[FileInfo] = []
    for table, columns in chunks:
        if count := len(columns["id"]):
            about = {
                "tables": tables.layout.names,
                "optimizer": table.settings.optimizer.name,
                "half_lives": list(map(str, tables.half_lives)),
            }
            arrays = {name: each for name, each in columns.items() if name != "stats" or tables.half_lives}
            arrays |= {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)}
            name = _name(role, tables.shard, len(files))
            files.append(
                write_arrays(output, folder, name, arrays, role=role, shard=tables.shard, count=count)
            )
    return files


def _name(role: str, shard: int, number: int) -> str:
    return f"{role}-{shard:04d}-{number:05d}.safetensors"


def _files(manifest: Manifest, role: str, shard: int, servers: int) -> list[FileInfo]:
    """The files that can hold anything for this server."""
    resized = manifest.servers != servers
    return [info for info in manifest.files if info.role == role and (resized or info.shard == shard)]
