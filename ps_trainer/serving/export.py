"""One feature's keys, out of the latest checkpoint."""

import numpy as np
import pyarrow as pa

from ps_trainer.config.problems import nearest
from ps_trainer.errors import UserError
from ps_trainer.serving.results import PART_ROWS, ResultFile
from ps_trainer.spec import PAIR_TABLE, ModelSpec
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, tables_for
from ps_trainer.store.snapshot import despite_retention, read_chain
from ps_trainer.table.shard import Tables
from ps_trainer.table.table import Table


def export_feature(output: Output, feature: str, result: ResultFile) -> int:
    """Writes the keys in the order of their ids, and returns how many there are."""

    def latest() -> Ref:
        record = Donefile(output).last
        if checkpoint := record.provisional or record.checkpoint:
            return checkpoint
        raise UserError(f"{output.url} holds no checkpoint; give the output folder of a job")

    def load(checkpoint: Ref) -> Tables:
        chain = read_chain(output, checkpoint)
        tables = tables_for(chain[-1].spec, [_table_of(chain[-1].spec, feature)])
        load_rows(output, chain, tables)
        return tables

    tables = despite_retention(latest, load)
    table, order = tables[0], np.argsort(tables[0].records["id"])
    parts = (_to_arrow(table, order[at : at + PART_ROWS]) for at in range(0, len(order), PART_ROWS))
    return result.write(parts, _to_arrow(table, order[:0]))


def _table_of(spec: ModelSpec, name: str) -> str:
    """`name` is that of a feature or of a table."""
    tables = {table: table for table in spec.tables if table != PAIR_TABLE} | {
        f.name: f.table_name for f in spec.data.sparse
    }
    if name not in tables:
        meant = nearest(name, tables)
        fix = f'did you mean "{meant}"?' if meant else f"there are: {', '.join(tables) or 'none'}"
        raise UserError(f'--feature: "{name}" is not a sparse feature of this job; {fix}')
    return tables[name]


def _to_arrow(table: Table, rows: np.ndarray) -> pa.Table:
    columns = table.records.take(rows)
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * table.dim
    embedding = pa.ListArray.from_arrays(offsets, columns["weights"].astype(np.float32).ravel())
    return pa.table(
        {name: columns[name].copy() for name in ("id", "shows", "clicks")} | {"embedding": embedding}
    )
