"""Writes the same rows in every format, reads files back as plain lists, and states the id rules plainly."""

import csv
import io
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import BadRow, Rows
from ps_trainer.data.splits import Split, cut
from ps_trainer.spec import Dataset


class Row(NamedTuple):
    label: float
    dense: list[float]
    ids: list[list[int]]


def plain_id(text: str) -> int:
    match = re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(\.0+)?", text)
    if match and -(2**63) <= int(match[1]) < 2**64:
        return int(match[1]) % 2**64
    return xxhash.xxh64_intdigest(text.encode())


def as_lists(rows: Rows) -> list[Row]:
    ids, offsets = rows.ids.tolist(), rows.offsets.tolist()
    cells = [ids[offsets[cell] : offsets[cell + 1]] for cell in range(len(offsets) - 1)]
    return [
        Row(label[0], dense, cells[row * rows.features : (row + 1) * rows.features])
        for row, (label, dense) in enumerate(zip(rows.labels.tolist(), rows.dense.tolist(), strict=True))
    ]


@dataclass
class Result:
    batches: list[Rows] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    bad: list[BadRow] = field(default_factory=list)

    @property
    def joined(self) -> Rows:
        return Rows.concat(self.batches)

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in as_lists(batch)]


NO_LABEL = (
    'column "y" is empty or absent; if this label may be unknown, '
    "give it `optional: true` or `given` in data.label"
)


def settings(**keys: Any) -> Dataset:
    """Rows keep their order, so that a test can compare them with what it wrote."""
    return DataSettings(**{"path": "unused", "label": "y", "shuffle": False} | keys).to_dataset()


def read_splits(reader: Reader, splits: list[Split]) -> Result:
    result = Result()
    for split in splits:
        batches = list(reader.batches(split))
        assert [batch.last for batch in batches] == [False] * (len(batches) - 1) + [True]
        for batch in batches:
            result.batches.append(batch.rows)
            result.left_out.update(batch.left_out)
            result.bad += batch.bad_samples
    return result


def read(path: Path | str, data: Dataset, batch_size: int = 512, **options: Any) -> Result:
    reader = Reader(data, batch_size=batch_size, **options)
    return read_splits(reader, cut(list_files(str(path), data), data))


def read_text(folder: Path, content: str | bytes, **keys: Any) -> Result:
    path = folder / "part"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(path, settings(**keys))


def ids_of(values, by_value=True, **keys):
    reader = Reader(settings(sparse=[{"name": "x", **keys}]).replace(ids_by_value=by_value), batch_size=1)
    return [row.ids[0] for row in as_lists(reader.from_columns({"x": values}))]


def write_numbered(path, count, first=0):
    """Each row's id is its number, and one in five is positive."""
    path.parent.mkdir(exist_ok=True)
    path.write_text("y,a\n" + "".join(f"{int(row % 5 == 0)},{row}\n" for row in range(first, first + count)))
    return path


def cut_at(path: Path, *positions: int) -> list[Split]:
    size = path.stat().st_size
    edges = [0, *positions, size]
    return [Split(str(path), edges[at], edges[at + 1], size, random.random()) for at in range(len(edges) - 1)]


def random_rows(seed: int, count: int, features: int = 2) -> list[Row]:
    """A label, two numbers, and lists of ids of every length of digits."""
    draws = random.Random(seed)

    def some_id() -> int:
        return draws.choice(
            [0, 2**53 + 1, 2**63, 2**64 - 1, *(draws.getrandbits(draws.randint(1, 64)),) * 12]
        )

    def number() -> float:
        return float(np.float32(round(draws.gauss(0, 1) * 10 ** draws.randint(-3, 9), draws.randint(0, 9))))

    return [
        Row(
            draws.randint(0, 1),
            [number(), number()],
            [[some_id() for _ in range(draws.choice([0, 1, 1, 1, 3, 12]))] for _ in range(features)],
        )
        for _ in range(count)
    ]


def _record(row: Row) -> dict[str, Any]:
    """Names are numbers, since some formats have no others: 1 and 2 are dense, and the rest sparse."""
    return {"y": row.label} | {str(name): value for name, value in enumerate([*row.dense, *row.ids], 1)}


def _values(row: Row) -> list[tuple[str, list[Any]]]:
    return [(name, value if isinstance(value, list) else [value]) for name, value in _record(row).items()]


def _pairs(row: Row) -> list[tuple[str, Any]]:
    """Interleaved, so that a feature's ids are neither together nor in the order of the config."""
    numbered = [(at, name, value) for name, values in _values(row)[::-1] for at, value in enumerate(values)]
    return [(name, value) for _, name, value in sorted(numbered, key=lambda item: item[0])]


def _lines(line: Callable[[Row], str]) -> Callable[[list[Row]], bytes]:
    return lambda rows: "".join(line(row) + "\n" for row in rows).encode()


def _csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_record(rows[0]))
    writer.writerows(["|".join(map(str, values)) for _, values in _values(row)] for row in rows)
    return text.getvalue().encode()


def _parquet(rows: list[Row]) -> bytes:
    records, sink = [_record(row) for row in rows], io.BytesIO()
    types = {name: pa.list_(pa.uint64()) if type(cell) is list else None for name, cell in records[0].items()}
    table = pa.table({name: pa.array([record[name] for record in records], types[name]) for name in types})
    pq.write_table(table, sink, row_group_size=max(len(rows) // 7, 3))
    return sink.getvalue()


def _libffm(row: Row) -> str:
    pairs = [
        f"{name}:0:{v}" if name in ("1", "2") else f"{name}:{v}:1" for name, v in _pairs(row) if name != "y"
    ]
    return " ".join([str(row.label), *pairs])


WRITERS: dict[str, Callable[[list[Row]], bytes]] = {
    "csv": _csv,
    "parquet": _parquet,
    "jsonl": _lines(lambda row: json.dumps(_record(row))),
    "slot": _lines(lambda row: " ".join(f"{name}:{value}" for name, value in _pairs(row))),
    "feasign": _lines(lambda row: " ".join(f"{value}:{name}" for name, value in _pairs(row))),
    "multislot": _lines(lambda row: " ".join(str(n) for _, v in _values(row) for n in [len(v), *v])),
    "libffm": _lines(_libffm),
    "libsvm": _lines(
        lambda row: " ".join(
            [str(row.label), f"1:{row.dense[0]}", f"2:{row.dense[1]}", *(f"{id_}:1" for id_ in row.ids[0])]
        )
    ),
}


def rows_for(kind: str, seed: int, count: int) -> list[Row]:
    if kind != "libsvm":
        return random_rows(seed, count)
    rows = random_rows(seed, count, features=1)  # its one feature shares its ids with the dense columns
    return [row._replace(ids=[[id_ for id_ in row.ids[0] if id_ not in (1, 2)]]) for row in rows]


def settings_for(kind: str, **keys: Any) -> Dataset:
    names = ["3"] if kind == "libsvm" else ["3", "4"]
    sparse = [{"name": name, "separator": "|" if kind == "csv" else None} for name in names]
    columns = ["y", "1..4"] if kind == "multislot" else None
    return settings(dense="1..2", sparse=sparse, columns=columns, **keys)
