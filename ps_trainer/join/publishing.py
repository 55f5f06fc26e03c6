"""Writes what others read in `OUT`: partitions of rows, the latest histories, and a description for `init`.

A file of rows is first committed as part of the state, and then copied to its partition. So a file that a
reader has seen is never made again with other rows.
"""

import posixpath
import shutil
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from urllib.parse import quote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ps_trainer.clock import start_micros
from ps_trainer.data.files import MARKER
from ps_trainer.data.partition.folder import LAYOUT, Layout
from ps_trainer.data.starter.joined import DESCRIPTION, Joined
from ps_trainer.join.counts import ROWS, Counts, label_key
from ps_trainer.join.histories import History
from ps_trainer.join.inputs.staging import write_parquet
from ps_trainer.join.settings import JoinConfig
from ps_trainer.join.state import State
from ps_trainer.store.backends.disk import TEMPORARY
from ps_trainer.store.output import Output

_HISTORIES = "_history"


class Publisher:
    def __init__(self, config: JoinConfig, state: State, counts: Counts) -> None:
        self._config, self._state, self._counts = config, state, counts
        self._out = Output(config.out, config.data.storage_options)
        self.layout = Layout(config.minutes, config.timezone)

    def describe(self) -> None:
        config = self._config
        fields = {"time": config.impressions.time, "labels": config.labels, "history": config.history}
        joined = msgspec.convert(fields, Joined, from_attributes=True)
        self._remove_temporary_files("")
        self._out.write(DESCRIPTION, msgspec.json.encode(joined))
        self._out.write(LAYOUT, msgspec.json.encode(self.layout))

    def prepare(self, rows: Iterable[pa.Table]) -> None:
        """Writes the files of rows for the next commit. Rows of earlier partitions make late files."""
        progress, config = self._state.progress, self._config
        for start, own in groupby(self._by_partition(rows), lambda piece: piece[0]):
            (path,) = write_parquet(
                (self._named(rows) for _, rows in own), self._state.new_file, compact=True
            )
            number = (progress.minute - start) // config.minutes
            progress.unpublished[path.name] = f"{self.layout.name(start)}/part-{number:05}.parquet"

    def publish(self) -> None:
        """Puts the files of the last commit in their partitions. After a kill, this is done again."""
        out, last = self._out, self._state.progress.minute - self._config.minutes
        for path, name in self._state.unpublished().items():
            if not out.exists(name):
                self._remove_temporary_files(name.rpartition("/")[0])
                with path.open("rb") as file, out.open_write(name) as copy:
                    shutil.copyfileobj(file, copy)
        if last >= self._config.span.start and not out.exists(marker := f"{self.layout.name(last)}/{MARKER}"):
            self._remove_temporary_files(self.layout.name(last))
            out.write(marker, b"")
        self._state.note_published()

    def publish_history(self, history: History) -> None:
        settled = start_micros(self._state.progress.minute, self._config.timezone)
        schema, lists = history.latest(settled, settled + self._config.reach())
        self._remove_temporary_files(_HISTORIES)
        name = f"{_HISTORIES}/{quote(history.settings.name, safe='')}.parquet"
        with self._out.open_write(name) as file, pq.ParquetWriter(file, schema) as writer:
            for table in lists:
                writer.write_table(table)

    def _by_partition(self, tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
        """Cuts rows that are in the order of their times, and gives each piece with its partition's start."""
        config = self._config
        micros = partial(start_micros, timezone=config.timezone)
        starts = range(config.span.start, self._state.progress.minute + 1, config.minutes)
        for rows in tables:
            while len(rows):
                times = rows["time"].to_numpy()
                start = starts[bisect_right(starts, times[0], key=micros) - 1]
                count = int(np.searchsorted(times, micros(start + config.minutes)))
                yield start, rows[:count]
                rows = rows[count:]

    def _named(self, rows: pa.Table) -> pa.Table:
        """Gives the columns their users' names. One that only earlier rows had is empty, and still there."""
        config, counts = self._config, self._counts.of(ROWS)
        names = dict(self._state.progress.columns)
        names |= {f"history_{at}": history.name for at, history in enumerate(config.history)}
        counts[ROWS] += len(rows)
        for at, label in enumerate(config.labels):
            names[f"label_{at}"] = label.name
            counts[label_key(at)] += pc.sum(rows[f"label_{at}"]).as_py()
        empty = pa.nulls(len(rows), pa.string())
        return pa.table(
            {name: rows[ours] if ours in rows.column_names else empty for ours, name in names.items()}
        )

    def _remove_temporary_files(self, folder: str) -> None:
        for name in filter(TEMPORARY.fullmatch, self._out.list(folder)):
            self._out.remove(posixpath.join(folder, name))
