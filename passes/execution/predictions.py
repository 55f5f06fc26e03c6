"""Writes a pass's scores as Parquet files, a bounded number of rows at a time."""

from typing import Any

from ps_trainer.clock import Pass, to_datetime
from ps_trainer.store.output import Output
from ps_trainer.wire.messages import Scored

ROWS_PER_FILE = 500_000


def discard_predictions(output: Output, pass_: Pass, keep: int = 0) -> None:
    """Removes what an earlier attempt at this pass wrote, beyond its first `keep` files."""
    folder, prefix = _place(pass_)
    for name in output.list(folder):
        if name.startswith(prefix) and f"{folder}/{name}" >= _path(pass_, keep):
            output.remove(f"{folder}/{name}")


def _place(pass_: Pass) -> tuple[str, str]:
    """The folder of a pass's files, and a prefix that tells apart passes of different lengths in it."""
    return f"predictions/{pass_.day}/{pass_.number:04d}", f"{to_datetime(pass_.start):%H%M}-"


def _path(pass_: Pass, number: int) -> str:
    folder, prefix = _place(pass_)
    return f"{folder}/{prefix}{number:06d}.parquet"


class Predictions:
    def __init__(self, labels: tuple[str, ...], output: Output, pass_: Pass, files: int = 0) -> None:
        """Goes on after the `files` that an earlier attempt at this pass committed."""
        self.files = files
        self._output, self._labels, self._pass = output, labels, pass_
        self._pending: list[Scored] = []
        self._rows = 0
        discard_predictions(output, pass_, files)

    def add(self, scored: Scored) -> None:
        self._pending.append(scored)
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
        self._output.write(_path(self._pass, self.files), sink.getvalue().to_pybytes())
        self.files, self._pending, self._rows = self.files + 1, [], 0

    def _columns(self, scored: Scored) -> dict[str, Any]:
        import pyarrow as pa

        labels = [pa.array(each, from_pandas=True) for each in scored.labels.T]  # an unknown one is null
        columns = {"label": labels[0], "score": scored.scores[:, 0]}
        for number, name in enumerate(self._labels[1:], 1):
            columns |= {f"label_{name}": labels[number], f"score_{name}": scored.scores[:, number]}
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
