"""DuckDB, over Parquet files of the join's own.

No SQL holds a user's text. Columns go by names that the join makes up, and values and paths are parameters.
"""

import glob
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from ps_trainer.errors import Failure

EVER = 2**62  # later than any time
_MB_PER_THREAD = 500
_SORTED_SHARE, _SAMPLE_ROWS = 1 / 6, 1000  # the share of the memory that the rows of one sort may take
_SIGNED = {"TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER"}


class Database:
    """Its tables, views and scratch files last until `clear`."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch: Path, memory_mb: int) -> None:
        self._connection, self._scratch, self._numbers = connection, scratch, count()
        self._sorted_bytes = _SORTED_SHARE * memory_mb * 1e6
        self._schemas: dict[str, dict[str, str]] = {}  # DuckDB's types for each schema of a file
        self._types: dict[str, dict[str, list[str]]] = {}
        self._values: dict[str, Any] = {}  # the parameters of the views
        self._tables: list[str] = []
        self._files: list[Path] = []

    def one(self, query: str, **values: Any) -> tuple[Any, ...]:
        """The one row of an aggregate."""
        return self._execute(query, values).fetchall()[0]

    def table(self, query: str, **values: Any) -> str:
        """Stores a result, and returns its name."""
        self._tables.append(name := f"table_{next(self._numbers)}")
        self._execute(f"CREATE TEMPORARY TABLE {name} AS {query}", values).fetchall()
        return name

    def batches(self, query: str, rows: int = 65_536, **values: Any) -> pa.RecordBatchReader:
        """Streams a result. No other query may run until it has been read."""
        return self._connection.sql(query, params=self._used_by(query, values)).to_arrow_reader(rows)

    def ask_of(self, rows: pa.Table, query: str) -> tuple[Any, ...]:
        """The one row of an aggregate that reads `rows` by that name."""
        return self._connection.register("rows", rows).execute(query).fetchall()[0]

    def scratch_file(self) -> Path:
        self._files.append(path := self.lasting_file())
        return path

    def lasting_file(self) -> Path:
        """A place for a file that outlasts `clear`, but not the run."""
        return self._scratch / f"{secrets.token_hex(8)}.parquet"

    def write(self, path: Path, query: str, **values: Any) -> None:
        # Without a limit on its bytes, a row group of wide rows does not fit the memory.
        copy = f"COPY ({query}) TO $path (FORMAT parquet, ROW_GROUP_SIZE_BYTES '16MB')"
        self._execute(copy, values | {"path": str(path)}).fetchall()

    def view(self, files: Iterable[Path], required: Sequence[str], first: int = 0, last: int = EVER) -> str:
        """A subquery for the rows of some files whose `time` lies from `first` to `last`.

        The `required` columns exist even if no file has them.
        """
        alike = defaultdict(list)
        for file in files:
            alike[_schema_of(file)].append(glob.escape(str(file)))
        reads, kinds = {}, defaultdict(list)
        for schema, own in alike.items():
            read = f"read_parquet({self._parameter(own)}, hive_partitioning = false)"
            if schema not in self._schemas:
                described = self._execute(f"DESCRIBE FROM {read}", {}).fetchall()
                self._schemas[schema] = {name: kind for name, kind, *_ in described}
            reads[read] = self._schemas[schema]
            for name, kind in reads[read].items():
                kinds[name].append(kind)
        parts = []
        for read, types in reads.items():
            cells = (f"{_cast(name, kind, kinds[name])} AS {name}" for name, kind in types.items())
            parts.append(f"SELECT {', '.join(cells)} FROM {read}")
        if absent := [f"NULL::BIGINT AS {name}" for name in ("time", *required) if name not in kinds]:
            parts.append(f"SELECT {', '.join(absent)} WHERE false")
        times = f"time BETWEEN {self._parameter(first)} AND {self._parameter(last)}"
        self._types[view := f"(FROM ({' UNION ALL BY NAME '.join(parts)}) WHERE {times})"] = dict(kinds)
        return view

    def slices(self, rows: str, added_bytes: int = 0, **values: Any) -> list[str]:
        """Cuts rows into subqueries that follow each other by `time` and `serial`, and each fit the memory.

        DuckDB runs out of memory when it sorts wide rows on the disk. A row is to grow by `added_bytes`.
        """
        if self.one(f"SELECT count(*) FROM {rows}", **values)[0] <= _SAMPLE_ROWS:
            return [rows]
        sample = self.batches(f"FROM {rows} LIMIT {_SAMPLE_ROWS}", **values).read_all()
        size = int(self._sorted_bytes / (sample.nbytes / _SAMPLE_ROWS + added_bytes)) + 1
        query = f"""
            SELECT time, serial FROM {rows} QUALIFY row_number() OVER (ORDER BY time, serial) % $size = 0
            ORDER BY ALL"""
        edges = [(0, 0), *self._execute(query, values | {"size": size}).fetchall(), (EVER, 0)]
        slices = []
        for start, stop in pairwise(edges):
            first, first_serial, last, last_serial = map(self._parameter, (*start, *stop))
            slices.append(f"""(
                FROM {rows} WHERE time BETWEEN {first} AND {last}
                AND (time > {first} OR serial >= {first_serial})
                AND (time < {last} OR serial < {last_serial}))""")
        return slices

    def types(self, view: str) -> dict[str, list[str]]:
        """The columns that a view's files really have, each with the types that it has in them."""
        return self._types[view]

    def clear(self) -> None:
        if self._tables:
            self._execute(";".join(f"DROP TABLE {name}" for name in self._tables), {}).fetchall()
        for path in self._files:
            path.unlink(missing_ok=True)
        self._tables, self._files, self._types, self._values = [], [], {}, {}

    def _parameter(self, value: Any) -> str:
        self._values[name := f"parameter_{next(self._numbers)}"] = value
        return f"${name}"

    def _execute(self, query: str, values: dict[str, Any]) -> duckdb.DuckDBPyConnection:
        return self._connection.execute(query, self._used_by(query, values))

    def _used_by(self, query: str, values: dict[str, Any]) -> dict[str, Any]:
        known = self._values | values
        return {name: known[name] for name in re.findall(r"\$(\w+)", query)}


@contextmanager
def open_database(scratch: Path, memory_mb: int) -> Iterator[Database]:
    settings: dict[str, Any] = {
        "memory_limit": f"{memory_mb}MB",
        "threads": max(min(os.cpu_count() or 1, memory_mb // _MB_PER_THREAD), 1),
        "temp_directory": str(scratch / "spilled"),
        "preserve_insertion_order": False,
        "enable_external_file_cache": False,
        "autoinstall_known_extensions": False,
    }
    with duckdb.connect(config=settings) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false").fetchall()
        try:
            yield Database(connection, scratch, memory_mb)
        except duckdb.OutOfMemoryException as error:
            cause = str(error).splitlines()[0]
            raise Failure(f"{cause}; raise memory_mb, or make room in {scratch}, and run again") from None
        except (duckdb.IOException, OSError) as error:
            raise Failure(
                f"cannot work in {scratch.parent}: {error}; nothing is lost, so run again"
            ) from None


def _cast(column: str, own: str, kinds: Sequence[str]) -> str:
    """The SQL that gives a column of type `own` one in common with all `kinds`, and leaves each value its id.

    DuckDB's own choice would turn whole numbers into floats, and round large ids.
    """
    if len(set(kinds)) == 1 or _SIGNED.issuperset(kinds):
        return column
    if own.endswith("]"):
        return f"{column}::VARCHAR[]"
    if any(kind.endswith("]") for kind in kinds):
        return f"CASE WHEN {column} IS NOT NULL THEN [{column}::VARCHAR] END"
    return f"{column}::VARCHAR"


def coalesce(columns: Mapping[str, Sequence[str]]) -> str:
    """The SQL of the first value among some columns of views, which come with their `types`."""
    kinds = [kind for own in columns.values() for kind in own]
    as_list = {name: max(own, key=lambda kind: kind.endswith("]")) for name, own in columns.items()}
    return f"coalesce({', '.join(_cast(name, kind, kinds) for name, kind in as_list.items())})"


@lru_cache(maxsize=4096)
def _schema_of(file: Path) -> str:
    """No name of a file is ever used twice."""
    return str(pq.read_schema(file).remove_metadata())
