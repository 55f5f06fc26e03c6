"""Writes a pass's scores as Parquet files, a bounded number of rows at a time."""

from typing import Any

from ps_trainer.clock import Pass, to_datetime
from ps_trainer.config import Config
from ps_trainer.store.output import Output
from ps_trainer.wire.messages import Scored

ROWS_PER_FILE = 500_000


class Predictions:
    def __init__(self, config: Config, output: Output, pass_: Pass, files: int = 0) -> None:
        """Removes what an earlier try at this pass wrote, beyond the first `files` that it committed."""
        self.files = files
        self._output, self._labels = output, config.data.label
        self._folder = f"predictions/{pass_.day}/{pass_.number:04d}"
        # After a change of `passes.minutes`, two passes of a day can have the same number.
        self._prefix = f"{to_datetime(pass_.start):%H%M}-"
        self._pending: list[Scored] = []
        self._rows = 0
        for name in output.list(self._folder):
            if name.startswith(self._prefix) and name >= self._name(files):
                output.remove(f"{self._folder}/{name}")

    def add(self, scored: Scored) -> None:
        # Copies, since views would keep the whole message in memory.
        weights = None if scored.weights is None else scored.weights.copy()
        self._pending.append(Scored(scored.labels.copy(), scored.scores.copy(), weights, scored.keep))
        self._rows += len(scored.labels)
        if self._rows >= ROWS_PER_FILE:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        import pyarrow as pa
        import pyarrow.parquet as pq

        tables = [pa.table(self._columns(scored)) for scored in self._pending]
        sink = pa.BufferOutputStream()
        pq.write_table(_joined(tables), sink)
        self._output.write(f"{self._folder}/{self._name(self.files)}", sink.getvalue().to_pybytes())
        self.files, self._pending, self._rows = self.files + 1, [], 0

    def _name(self, number: int) -> str:
        return f"{self._prefix}{number:06d}.parquet"

    def _columns(self, scored: Scored) -> dict[str, Any]:
        import pyarrow as pa

        columns = {"label": scored.labels[:, 0], "score": scored.scores[:, 0]}
        for number, name in enumerate(self._labels[1:], 1):
            columns |= {f"label_{name}": scored.labels[:, number], f"score_{name}": scored.scores[:, number]}
        if scored.keep:
            kept = pa.ipc.open_stream(scored.keep).read_all()
            for name in kept.column_names:
                columns[f"kept_{name}" if name in columns else name] = kept[name]
        return columns


def _joined(tables: list[Any]) -> Any:
    """Files of one pass may give a kept column different types. Then it is kept as text."""
    import pyarrow as pa

    mixed = {
        column.name
        for column in tables[0].schema
        if any(table.schema.field(column.name).type != column.type for table in tables)
    }
    schema = pa.schema(
        [each.with_type(pa.string()) if each.name in mixed else each for each in tables[0].schema]
    )
    return pa.concat_tables([table.cast(schema) for table in tables] if mixed else tables)
