"""One feature's keys, out of the latest checkpoint."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ps_trainer.config.problems import nearest
from ps_trainer.errors import UserError
from ps_trainer.serving.results import PART_ROWS, ResultFile, as_lists
from ps_trainer.spec import PAIR_TABLE, ModelSpec
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.ordered import keys_in_order, record_type
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import despite_retention, read_chain


def export_feature(output: Output, feature: str, result: ResultFile) -> int:
    """Writes the keys in the order of their ids, and returns how many there are."""

    def latest() -> Ref:
        record = Donefile(output).last
        if checkpoint := record.provisional or record.checkpoint:
            return checkpoint
        raise UserError(f"{output.url} holds no checkpoint; give the output folder of a job")

    def read(checkpoint: Ref) -> Iterator[np.ndarray]:
        chain = read_chain(output, checkpoint)
        return keys_in_order(output, chain, _table_of(chain[-1].spec, feature))

    ranges = despite_retention(latest, read)
    parts = (keys[at : at + PART_ROWS] for keys in ranges for at in range(0, len(keys), PART_ROWS))
    return result.write(map(_to_arrow, parts), _to_arrow(np.empty(0, record_type(1))))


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


def _to_arrow(records: np.ndarray) -> pa.Table:
    columns = {name: records[name].copy() for name in ("id", "shows", "clicks")}
    return pa.table(columns | {"embedding": as_lists(records["weights"])})
