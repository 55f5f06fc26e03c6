"""Keeps traced programs in the user's cache folder. A miss, damage or a read-only folder only costs time."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from ps_trainer.kernel_cache import user_cache
from ps_trainer.models.program import Program

_KEPT = 256


def cached_program(key: str, trace: Callable[[], Program | None]) -> Program | None:
    """The file starts with a checksum, so that a reader notices one that another job is still writing."""
    path = Path(user_cache(), "ps-trainer", "programs", f"{key}-torch-{torch.__version__}")
    with suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == xxhash.xxh3_64_hexdigest(content).encode():
            return Program(*content.split(b"\n", 1))  # the graph is one line
    if program := trace():
        content = b"\n".join(program)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(xxhash.xxh3_64_hexdigest(content).encode() + b"\n" + content)
            for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()
    return program
