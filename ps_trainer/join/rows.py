"""Puts together a step's rows: the impressions whose windows have closed, and repeats of earlier rows.

Rows have `time`, which decides their partition, `label_N`, `history_N`, and the columns of the inputs.
"""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from ps_trainer.join.counts import Counts
from ps_trainer.join.histories import History, Recall
from ps_trainer.join.inputs.staging import write_parquet
from ps_trainer.join.intake import IS_DUE, LOGGED, Step
from ps_trainer.join.labels import Labeller
from ps_trainer.join.settings import IMPRESSIONS, JoinConfig
from ps_trainer.join.state import State
from ps_trainer.join.tables import TableLookup

WRITTEN = "written"
"""The state's table of the rows that may come again. A repeat has exactly its first row's features."""

_BATCH_ROWS, _BATCH_VALUES, _CELL_BYTES = 16_384, 1 << 20, 8


class RowMaker:
    def __init__(
        self,
        config: JoinConfig,
        state: State,
        counts: Counts,
        labeller: Labeller,
        histories: Sequence[History],
    ) -> None:
        self._config, self._state, self._db, self._counts = config, state, state.db, counts
        self._labeller, self._histories = labeller, histories
        self._tables = [TableLookup(config, state, counts, at) for at in range(len(config.tables))]
        self._labels = [f"label_{at}" for at in range(len(config.labels))]
        self._repeating = {at for at, label in enumerate(config.labels) if label.late == "repeat"}

    def rows(self, step: Step, repeats: Mapping[int, str]) -> Iterator[pa.Table]:
        """Yields the rows in the order of their times. `repeats` has a table for each repeating label."""
        if not repeats:
            yield from self._first_rows(step)
            return
        db = self._db
        if files := write_parquet(self._first_rows(step), db.scratch_file):
            may_repeat = " OR ".join(map(self._was_negative, repeats))
            self._state.append(WRITTEN, f"FROM {db.view(files, ())} WHERE {may_repeat}")
        for label, table in repeats.items():
            first, last = db.one(f"SELECT min(shown), max(shown) FROM {table}")
            if first is not None:
                written = self._state.view(WRITTEN, ["serial", *self._labels], first, last)
                files.append(db.scratch_file())
                db.write(
                    files[-1],
                    f"""SELECT first.* REPLACE (again.time AS time), {label} AS repeated
                    FROM {written} first JOIN {table} again USING (serial)
                    WHERE {self._was_negative(label)}""",
                )
        labels = ", ".join(map(self._label_cell, range(len(self._labels))))
        for rows in db.slices(db.view(files, ["serial", "repeated", *self._labels])):
            query = f"SELECT * REPLACE ({labels}) FROM {rows} ORDER BY time, serial, repeated NULLS FIRST"
            yield from map(pa.table, db.batches(query, self._batch_rows()))

    def _first_rows(self, step: Step) -> Iterator[pa.Table]:
        config, db = self._config, self._db
        keys = [f"key_{at}" for at in range(len(config.labels))]
        keys += [f"owner_key_{at}" for at in range(len(config.history))]
        keys += [f"table_key_{at}" for at in range(len(config.tables))]
        shown = self._state.view(IMPRESSIONS, ["serial", *keys], step.since, step.end - 1)
        due = db.table(
            f"SELECT serial, time, {', '.join(keys)} FROM {shown} WHERE {IS_DUE}", **step._asdict()
        )
        first, late = db.one(
            f"SELECT min(time), count(*) FILTER (time < $start) FROM {due}", start=step.start
        )
        if first is None:
            return
        self._counts.of(IMPRESSIONS)["late"] += late

        cells = ["shown.serial", "shown.time", *(name for name in db.types(shown) if name.startswith(LOGGED))]
        joins = {}
        for at, label in enumerate(config.labels):
            if label.late == "wait":
                joins[f"first_{at}"] = self._labeller.first_events(at, due)
            cells.append(
                f"({f'first_{at}.serial IS NOT NULL' if label.late == 'wait' else 0})::TINYINT AS label_{at}"
            )
        for at, table in enumerate(self._tables):
            joins[f"side_{at}"], columns = table.look_up(due)
            cells += columns
        recalls = [history.recall(shown, due, first, step.end) for history in self._histories]
        for at, recall in enumerate(recalls):
            joins[f"range_{at}"] = recall.ranges
            cells += [f"range_{at}.start AS start_{at}", f"range_{at}.stop AS stop_{at}"]
        joined = " ".join(
            f"LEFT JOIN {table} {name} ON {name}.serial = shown.serial" for name, table in joins.items()
        )
        for part in db.slices(f"(FROM {shown} WHERE {IS_DUE})", _CELL_BYTES * len(cells), **step._asdict()):
            query = f"SELECT {', '.join(cells)} FROM {part} shown {joined} ORDER BY shown.time, shown.serial"
            for batch in db.batches(query, self._batch_rows(), **step._asdict()):
                yield _with_histories(batch, recalls)

    def _batch_rows(self) -> int:
        width = len(self._state.progress.columns) + sum(each.length for each in self._config.history)
        return min(_BATCH_ROWS, _BATCH_VALUES // (width + 1) + 1)

    def _was_negative(self, label: int) -> str:
        """The SQL for whether a first row has the waiting labels that a repeating one is given."""
        given = [at for at in self._config.chain(label) if at not in self._repeating]
        return f"({' AND '.join(['true', *(f'label_{at} = 1' for at in given)])})"

    def _label_cell(self, label: int) -> str:
        """A label is 0 until the repeating ones among itself and those that it is given are 1.

        A repeat is 1 in the label that it is `repeated` for, and in those that this one is given.
        """
        chain, name = self._config.chain, self._labels[label]
        if not (awaited := self._repeating.intersection(chain(label))):
            return f"{name} AS {name}"
        causes = ", ".join(str(at) for at in self._repeating if awaited.issubset(chain(at)))
        return f"if(repeated IN ({causes}), {1 if label in self._repeating else name}, 0)::TINYINT AS {name}"


def _with_histories(batch: pa.RecordBatch, recalls: Sequence[Recall]) -> pa.Table:
    rows = pa.table(batch)
    for at, recall in enumerate(recalls):
        lists = recall.lists(batch[f"start_{at}"], batch[f"stop_{at}"], batch["time"])
        rows = rows.drop_columns([f"start_{at}", f"stop_{at}"]).append_column(f"history_{at}", lists)
    return rows
