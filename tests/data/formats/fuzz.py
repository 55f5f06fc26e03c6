"""Feeds damaged files to every parser, under bounds checks: `python -m tests.data.formats.fuzz ROUNDS`."""

import gc
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numba
import numpy as np

from ps_trainer.data.cells.intrinsics import padded, word
from ps_trainer.data.formats import lines
from ps_trainer.data.reader import Reader
from ps_trainer.data.starter.text import starter_config
from ps_trainer.errors import UserError
from tests.data.reading import WRITERS, cut_at, read_splits, rows_for, settings_for

PIECES = [
    *(bytes([letter]) for letter in b'\n\n\r\t ,;:|"\\{}[]#-.e019\0\xff\xc3'),
    b"\\u",
    b"\\ud83d",
    b"9" * 25,
]
EXTRAS = {"keep": "3", "missing_words": ["9"]}


def damage(content: bytes, draws: random.Random) -> bytes:
    changed = bytearray(content[: draws.randint(1, len(content))] if draws.random() < 0.5 else content)
    spared = content.find(b"\n") + 1 if draws.random() < 0.8 else 0
    for _ in range(draws.choice([0, 1, 3, 30])):
        at = draws.randint(min(spared, len(changed)), len(changed))
        noise = b"".join(draws.choices(PIECES, k=draws.randint(0, 3))) * draws.choice([1, 1, 1, 40])
        changed[at : at + draws.randint(0, 3)] = draws.randbytes(5) if draws.random() < 0.1 else noise
    return bytes(changed) or b"\n"


def check(path: Path, reader: Reader, draws: random.Random) -> int:
    """Returns how many rows were bad."""
    lines.BLOCK_BYTES = draws.choice([1, 64, 1 << 20])
    whole = read_splits(reader, cut_at(path))
    assert np.isfinite(whole.joined.dense).all() and np.isin(whole.joined.labels, (0, 1)).all()
    halves = read_splits(reader, cut_at(path, draws.randint(1, path.stat().st_size)))
    assert (halves.rows, halves.left_out) == (whole.rows, whole.left_out), path.read_bytes()
    return whole.left_out["bad"]


def main(rounds: int) -> None:
    with suppress(IndexError):
        numba.njit(lambda text: word(text, len(text) - 7))(padded(b""))
        sys.exit("bounds checks are off; set NUMBA_BOUNDSCHECK=1, and NUMBA_CACHE_DIR to a folder for them")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "part"
        for kind, write in WRITERS.items():
            draws, bad = random.Random(kind), 0
            readers = [
                Reader(settings_for(kind, **keys), batch_size=3) for keys in ({"format": kind}, EXTRAS)
            ]
            for seed in range(rounds):
                path.write_bytes(damage(write(rows_for(kind, seed, 4)), draws))
                with suppress(UserError):
                    bad += check(path, draws.choice(readers), draws)
                with suppress(UserError):
                    starter_config(str(path))
            print(kind, bad, flush=True)


if __name__ == "__main__":
    gc.disable()  # collecting slows the compiler down, and this process is short-lived
    main(int(sys.argv[1]))
