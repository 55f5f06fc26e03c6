"""Commits as the pass loop makes them, without a model."""

import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ps_trainer.clock import Pass, to_minute
from ps_trainer.config import Config
from ps_trainer.config.passes import RetentionSettings
from ps_trainer.store.donefile import Donefile, Record, Ref
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.record import format_line
from ps_trainer.store.retention import remove_unretained
from ps_trainer.store.snapshot import Manifest, fresh_folder, write_arrays, write_manifest

SPEC = Config(
    output="out", passes={"days": "20240101+"}, data={"path": "%Y%m%d%H", "label": "y", "sparse": "a"}
).spec


def hour(number: int) -> Pass:
    """Hourly passes, counted from 1 on 2024-01-01."""
    start = to_minute(datetime(2024, 1, 1)) + 60 * (number - 1)
    return Pass(start, start + 60, 60)


def lines(count: int) -> list[bytes]:
    """The lines of a donefile of so many passes."""
    records = (Record(n, day=hour(n).day, through=hour(n)) for n in range(1, count + 1))
    return [format_line(record, "/out") + b"\n" for record in records]


def snapshot(
    output: Output,
    number: int,
    parent: Ref | None = None,
    kind: Literal["checkpoints", "inference"] = "checkpoints",
    size: int = 4,
) -> Ref:
    folder = fresh_folder(kind, hour(number))
    info = write_arrays(output, folder, "dense.safetensors", {"w": np.full(size, number)}, role="dense")
    return write_manifest(
        output, Manifest(folder, hour(number), SPEC, parent, (info,), settings={"retention": {}})
    )


class Writer:
    """Holds the lease while it is entered."""

    def __init__(self, output: Output, job: str = "job") -> None:
        self.output = output
        self.lease = Lease(output, job, os.getpid())

    def __enter__(self) -> "Writer":
        self.lease.__enter__()
        self.donefile = Donefile(self.output)
        return self

    def __exit__(self, *_: object) -> None:
        self.lease.__exit__()

    def append(self, **changes: Any) -> Record:
        return self.donefile.append(replace(self.donefile.last, **changes), self.lease)

    def commit(self, number: int, *, full: bool = True, dump: bool = False, size: int = 4) -> Record:
        last = self.donefile.last
        return self.append(
            kind="pass",
            day=hour(number).day,
            through=hour(number),
            checkpoint=snapshot(self.output, number, None if full else last.checkpoint, size=size),
            provisional=None,
            dump=snapshot(self.output, number, None if full else last.dump, "inference")
            if dump
            else last.dump,
        )

    def remove_unretained(self, **settings: int) -> None:
        remove_unretained(self.output, self.donefile, RetentionSettings(**settings), self.lease)


def contents(folder: Path) -> dict[str, bytes | None]:
    """Everything under a folder, to show that nothing changed."""
    paths = folder.rglob("*")
    return {str(path): path.read_bytes() if path.is_file() else None for path in paths}
