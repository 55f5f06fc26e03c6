"""All that the dense net needs to train on a row, packed into a fixed number of bytes."""

from typing import NamedTuple

import numpy as np

from ps_trainer.bfloat16 import narrow, widen
from ps_trainer.data.rows import Breakdown, Rows
from ps_trainer.models.contract import Schema


class RowInputs(NamedTuple):
    rows: Rows  # their ids are not kept
    embeddings: np.ndarray
    lengths: np.ndarray
    stats: np.ndarray


class RowPacker:
    """Packed rows are uint8 [rows, `size`]. Sorting them by their bytes sorts them by their lots."""

    def __init__(self, schema: Schema) -> None:
        self._type = np.dtype(
            [
                ("lot", ">u8"),
                ("weight", "<f4"),
                ("labels", "<f4", (len(schema.labels),)),
                ("dense", "<f4", (schema.dense_size,)),
                ("lengths", "<i4", (len(schema.sequences),)),
                ("embeddings", "<u2", (schema.width,)),
                ("stats", "<u2", (schema.stats_size,)),
            ]
        )
        self.size = self._type.itemsize

    def pack(self, inputs: RowInputs, lots: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Packs the rows that `which` names. A lot is a random number, which the rows of a group share."""
        rows, records = inputs.rows, np.empty(len(which), self._type)
        records["lot"], records["weight"] = lots[which], 1 if rows.weights is None else rows.weights[which]
        records["labels"], records["dense"] = rows.labels[which], rows.dense[which]
        records["lengths"] = inputs.lengths[which]
        records["embeddings"], records["stats"] = (
            narrow(inputs.embeddings[which]),
            narrow(inputs.stats[which]),
        )
        return records.view(np.uint8).reshape(len(which), self.size)

    def unpack(self, packed: np.ndarray) -> RowInputs:
        records = packed.reshape(-1).view(self._type)
        labels, dense, weights, lengths = (
            records[n].copy() for n in ("labels", "dense", "weight", "lengths")
        )
        groups = Breakdown(records["lot"].astype(np.uint64), np.empty((len(records), 0), np.uint64), {})
        rows = Rows(labels, dense, np.empty(0, np.uint64), np.zeros(1, np.int64), breakdown=groups)
        rows.weights = None if (weights == 1).all() else weights
        return RowInputs(rows, widen(records["embeddings"]), lengths, widen(records["stats"]))
