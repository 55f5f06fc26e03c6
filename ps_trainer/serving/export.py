"""One feature's keys, out of the latest checkpoint."""

import numpy as np
import pyarrow as pa

from ps_trainer.config import Config
from ps_trainer.config.problems import nearest
from ps_trainer.errors import UserError
from ps_trainer.serving.results import PART_ROWS, ResultFile
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows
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
        tables = Tables(_with_only(Config.model_validate(chain[-1].config), feature))
        load_rows(output, chain, tables)
        return tables

    tables = despite_retention(latest, load)
    table, order = tables[0], np.argsort(tables[0].records["id"])
    parts = (_to_arrow(table, order[at : at + PART_ROWS]) for at in range(0, len(order), PART_ROWS))
    return result.write(parts, _to_arrow(table, order[:0]))


def _with_only(config: Config, name: str) -> Config:
    """The config with only the table of this feature (or table) name, so that no other is loaded."""
    tables = {table: table for table in config.tables} | {f.name: f.table_name for f in config.data.sparse}
    if name not in tables:
        meant = nearest(name, tables)
        fix = f'did you mean "{meant}"?' if meant else f"there are: {', '.join(tables) or 'none'}"
        raise UserError(f'--feature: "{name}" is not a sparse feature of this job; {fix}')
    sparse = tuple(feature for feature in config.data.sparse if feature.table_name == tables[name])
    return config.model_copy(update={"data": config.data.model_copy(update={"sparse": sparse})})


def _to_arrow(table: Table, rows: np.ndarray) -> pa.Table:
    columns = table.records.take(rows)
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * table.dim
    embedding = pa.ListArray.from_arrays(offsets, columns["weights"].astype(np.float32).ravel())
    return pa.table(
        {name: columns[name].copy() for name in ("id", "shows", "clicks")} | {"embedding": embedding}
    )
