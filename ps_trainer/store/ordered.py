"""One table of a checkpoint in the order of its ids, by a merge sort through a temporary file.

The stored keys and deletions are cut into runs, in the order in which they apply, and each run is sorted.
The runs are then merged for one range of ids at a time, so the memory does not depend on the table's size.
"""

import tempfile
from collections.abc import Iterator

import numpy as np

from ps_trainer.store.output import Output
from ps_trainer.store.rows import StoredKeys, read_keys
from ps_trainer.store.snapshot import Manifest
from ps_trainer.table.layout import Layout
from ps_trainer.table.rowmap import joined
from ps_trainer.table.system.scratch import Scratch, ScratchArray

_SORTED_BYTES = 32 << 20  # about the size of a run, and of a range
_STRIDE = 256  # one id in so many of each run stays in memory, to tell where a range ends


def record_type(dim: int) -> np.dtype:
    numbers = [("id", np.uint64), ("shows", np.float64), ("clicks", np.float32)]
    return np.dtype([*numbers, ("weights", np.float32, (dim,)), ("is_deleted", bool)], align=True)


def keys_in_order(output: Output, chain: list[Manifest], table: str) -> Iterator[np.ndarray]:
    """Arrays of `record_type`, one for each range. The checkpoint has been read by the time this returns."""
    spec = chain[-1].spec.tables[table]
    layout, row_type = Layout({table: spec}), record_type(spec.dim)
    most = max(_SORTED_BYTES // row_type.itemsize, _STRIDE)
    parts, runs, file = [np.empty(0, row_type)], list[_Run](), None
    for chunk in (chunk for manifest in chain for chunk in read_keys(output, manifest, layout)):
        if sum(map(len, parts)) >= most:
            file = file or ScratchArray(Scratch(tempfile.gettempdir(), "TMPDIR"), row_type)
            runs.append(_Run(file, runs[-1].stop if runs else 0, _latest(parts)))
            parts = []
        parts.append(_as_records(chunk, row_type))
    if file:
        runs.append(_Run(file, runs[-1].stop, _latest(parts)))
    return (each[~each["is_deleted"]] for each in (_merged(runs, most) if runs else [_latest(parts)]))


class _Run:
    """Records in the order of their ids, which lie in a part of the file and are taken out once."""

    def __init__(self, file: ScratchArray, start: int, records: np.ndarray) -> None:
        file.write(start, records)
        self._file, self._start, self._next, self.stop = file, start, start, start + len(records)
        self.marks = records["id"][::_STRIDE].copy()

    def take_through(self, last_id: np.uint64) -> np.ndarray:
        beyond = self._start + _STRIDE * int(self.marks.searchsorted(last_id, "right"))
        records = self._file.read(self._next, min(beyond, self.stop))
        count = int(records["id"].searchsorted(last_id, "right"))
        self._next += count
        return records[:count]


def _merged(runs: list[_Run], most: int) -> Iterator[np.ndarray]:
    marks, step = np.sort(np.concatenate([run.marks for run in runs])), most // _STRIDE
    for last_id in (*marks[step::step], ~np.uint64(0)):
        yield _latest([run.take_through(last_id) for run in runs])


def _as_records(chunk: StoredKeys, row_type: np.dtype) -> np.ndarray:
    records = np.zeros(len(chunk.keys.ids), row_type)
    records["id"], records["is_deleted"] = chunk.keys.ids, not chunk.columns
    for name in ("shows", "clicks", "weights") if chunk.columns else ():
        records[name] = chunk.columns[name]
    return records


def _latest(parts: list[np.ndarray]) -> np.ndarray:
    """The last record of each id, in the order of the ids."""
    records = joined(parts)
    _, from_the_end = np.unique(records["id"][::-1], return_index=True)
    return records.take(len(records) - 1 - from_the_end)
