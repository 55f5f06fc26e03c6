"""How fast each format is read, beside pyarrow's CSV reader, and in how much memory.

    python benchmarks/formats.py

A row has a label, 13 floats and 26 ids of 19 digits. Times are CPU time on one thread, the median of
several rounds. Each round times the peer too, so the ratio holds on a busy machine.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from ps_trainer.config.data import DataSettings
from ps_trainer.data.files import list_files
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import cut
from ps_trainer.spec import Dataset

ROWS, ROUNDS, BATCH = 25_000, 7, 512
NAMES = [str(number) for number in range(40)]  # 0 is the label, 1 to 13 are floats, and the rest ids
LINES: dict[str, Callable[[list], str]] = {
    "multislot": lambda row: " ".join(map(str, [1, row[0], 13, *row[1:14], *(f"1 {n}" for n in row[14:])])),
    "csv": lambda row: ",".join(map(str, row)),
    "slot": lambda row: " ".join(f"{name}:{value}" for name, value in enumerate(row)),
    "feasign": lambda row: " ".join(f"{value}:{name}" for name, value in enumerate(row)),
    "jsonl": lambda row: json.dumps(dict(enumerate(row))),
    "libsvm": lambda row: " ".join(
        [str(row[0]), *(f"{n}:{row[n]}" for n in range(1, 14)), *(f"{id_}:1" for id_ in row[14:])]
    ),
    "libffm": lambda row: " ".join(
        [str(row[0]), *(f"{n}:0:{row[n]}" if n < 14 else f"{n}:{row[n]}:1" for n in range(1, 40))]
    ),
}
CASES = [*LINES, "parquet", "csv.zst", "csv.gz"]


def make_table() -> pa.Table:
    draws = np.random.default_rng(0)
    vocabulary = draws.integers(2**63, size=100_000)
    floats = [draws.random(ROWS).round(4) for _ in range(13)]
    ids = [vocabulary[draws.zipf(1.2, ROWS) % len(vocabulary)] for _ in range(26)]
    return pa.table([draws.integers(2, size=ROWS), *floats, *ids], names=NAMES)


def write(table: pa.Table, case: str, small: Path, large: Path) -> None:
    """The large file holds the same rows ten times."""
    if case == "parquet":
        pyarrow.parquet.write_table(table, small)
        pyarrow.parquet.write_table(pa.concat_tables([table] * 10), large)
        return
    rows = zip(*table.to_pydict().values(), strict=True)
    with pa.output_stream(small) as stream:  # compresses by the suffix
        stream.write("".join(LINES[case.partition(".")[0]](list(row)) + "\n" for row in rows).encode())
    large.write_bytes(small.read_bytes() * 10)


def settings(case: str) -> Dataset:
    keys = {"dense": "1..13", "sparse": "14..39", "columns": NAMES}
    if case == "multislot":
        keys |= {"dense": {"name": "floats", "size": 13}, "columns": ["0", "floats", "14..39"]}
    if case == "libsvm":
        keys["sparse"] = "ids"
    return DataSettings(path="unused", label="0", **keys).to_dataset()


def reading(path: Path, data: Dataset) -> Callable[[], int]:
    """A function that lists, cuts and reads the file, as a pass does."""
    reader = Reader(data, batch_size=BATCH)
    return lambda: sum(
        len(batch.rows) for split in cut(list_files(str(path), data), data) for batch in reader.batches(split)
    )


def read_with_pyarrow(path: Path) -> int:
    return len(pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False, column_names=NAMES)))


def seconds_per_row(*readers: Callable[[], int]) -> list[float]:
    def timed(read: Callable[[], int]) -> float:
        start = time.process_time()
        rows = read()
        return (time.process_time() - start) / rows

    rounds = [[timed(read) for read in readers] for _ in range(ROUNDS + 1)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_mib(path: Path, case: str) -> float:
    """Of this process, which must be a fresh one."""
    reading(path, settings(case))()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def compare_formats(folder: Path) -> None:
    table, peer = make_table(), folder / "peer.csv"
    write(table, "csv", peer, folder / "unused")
    print(
        "| Format | Rows a second | ms per 512 rows | Times pyarrow's CSV | Peak MiB | Ten times the file |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for case in CASES:
        small, large = folder / f"small.{case}", folder / f"large.{case}"
        write(table, case, small, large)
        read = reading(small, settings(case))
        assert read() == ROWS
        ours, theirs = seconds_per_row(read, partial(read_with_pyarrow, peer))
        with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = [pool.apply(peak_mib, (path, case)) for path in (small, large)]
        large.unlink()
        print(
            f"| {case} | {round(1 / ours, -3):,.0f} | {ours * BATCH * 1e3:.2f} | {theirs / ours:.2f} "
            f"| {peaks[0]:.0f} | {peaks[1]:.0f} |",
            flush=True,
        )


def compare_shapes(folder: Path) -> None:
    draws, readers, ids_per_row = np.random.default_rng(1), [], []
    for slots, most, rows in (26, 1, 60_000), (300, 5, 2000):
        sizes = draws.integers(1, most + 1, (200, slots))
        lines = [
            " ".join(f"{n} " + " ".join(map(str, draws.integers(2**63, size=n))) for n in row)
            for row in sizes
        ]
        (path := folder / f"{slots}-slots").write_text(
            "".join(f"1 0 {line}\n" for line in lines) * (rows // 200)
        )
        names = f"1..{slots}"
        readers.append(
            reading(
                path, DataSettings(path="unused", label="0", sparse=names, columns=["0", names]).to_dataset()
            )
        )
        ids_per_row.append(sizes.sum() / len(sizes))
    narrow, wide = np.array(seconds_per_row(*readers)) / ids_per_row * 1e9
    print(f"\nMultiSlot, per id: {narrow:.1f} ns with 26 slots of 1 id, {wide:.1f} ns with 300 of 1 to 5.")

    (tiny := folder / "hour").mkdir()
    (tiny / "part.csv").write_text("y,a,b,c,d,e,f,g\n" + "0,UA,UA1545,N14228,EWR,IAH,5,Tue\n" * 37)
    read = reading(tiny, DataSettings(path="unused", label="y", sparse=list("abcdefg")).to_dataset())
    (seconds,) = seconds_per_row(lambda: sum(read() for _ in range(200)))
    print(f"A CSV file of 37 rows, listed, cut and read: {seconds * 37e3:.2f} ms.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare_formats(Path(scratch))
        compare_shapes(Path(scratch))
