"""Removes the saved predictions of rows that hold erased ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ps_trainer.data.cells.block import Fault
from ps_trainer.data.erased import rows_with_erased
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.transforms import Features
from ps_trainer.data.formats import arrow
from ps_trainer.errors import UserError
from ps_trainer.store.backends.disk import TEMPORARY
from ps_trainer.store.erasure.targets import Targets
from ps_trainer.store.erasure.texts import files_in
from ps_trainer.store.output import Output


def erase_from_predictions(output: Output, targets: Targets) -> int:
    """Removes the rows whose kept columns hold one of the ids, and returns how many those were."""
    removed = 0
    for name in files_in(output, "predictions", depth=2):
        if TEMPORARY.fullmatch(name.rpartition("/")[2]):
            output.remove(name)
        elif name.endswith(".parquet"):
            try:
                table = pq.read_table(pa.BufferReader(output.read(name)))
            except (pa.ArrowException, OSError):
                raise UserError(
                    f"{output.path(name)} cannot be read; delete it, and run `erase` again"
                ) from None
            found = np.zeros(len(table), bool)
            for column in targets.readers:
                # A kept column gets this prefix if the file has a column of that name already.
                for kept in [each for each in (f"kept_{column}", column) if each in table.column_names][:1]:
                    found |= _cells_with_erased(table[kept], column, targets)
            if found.any():
                pq.write_table(table.filter(~found), sink := pa.BufferOutputStream())
                output.write(name, sink.getvalue().to_pybytes())
                removed += int(found.sum())
    return removed


def _cells_with_erased(cells: pa.ChunkedArray, column: str, targets: Targets) -> np.ndarray:
    """Reads the cells as the job did. A list of JSON Lines was kept with spaces between its items."""
    data, readings = targets.readers[column], [cells]
    if pa.types.is_string(cells.type) and pc.any(pc.match_substring(cells, " ")).as_py():
        readings.append(pc.split_pattern(cells, " "))
    found, columns = np.zeros(len(cells), bool), Columns(data, labelled=False)
    features = Features(columns, warns=False)
    for reading in readings:
        start = 0
        for block in arrow.blocks([pa.table({column: reading})], columns, "the predictions"):
            rows = features.read(block)
            good = start + np.flatnonzero(block.rows["fault"] == Fault.NONE)
            found[good] |= rows_with_erased(rows, data, targets.fingerprints)
            start += len(block.rows)
    return found
