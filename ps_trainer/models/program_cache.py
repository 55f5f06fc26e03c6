"""Keeps traced programs in the user's cache folder. A miss, damage or a read-only folder only costs time."""

import os
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from ps_trainer.kernel_cache import user_cache
from ps_trainer.models.program import Program

_KEPT = 256


def recall(key: str) -> Program | None:
    try:
        checksum, _, content = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != xxhash.xxh3_64_hexdigest(content).encode():
        return None
    graph, _, constants = content.partition(b"\n")
    return Program(graph=graph, constants=constants)


def remember(key: str, program: Program) -> None:
    """Stores a program with a checksum, so that a reader notices a file that another job is still writing."""
    path = _path(key)
    content = program.graph + b"\n" + program.constants  # the graph is one line
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(xxhash.xxh3_64_hexdigest(content).encode() + b"\n" + content)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
            old.unlink()


def _path(key: str) -> Path:
    return Path(user_cache(), "ps-trainer", "programs", f"{key}-torch-{torch.__version__}")
