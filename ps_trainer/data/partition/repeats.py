"""Finds the rows of a cut that an earlier cut has written to the same partition, and drops them."""

import filecmp
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import DEFAULTS, DataFile, list_files
from ps_trainer.data.partition.logs import open_log

_LEAST_EXCESS = 3  # so many times more rows than chance explains must be there already
_MOST_CHANCE = 1e-3  # that rows which are taken for repeats are different events


def drop_repeats(staged: Path, old: list[DataFile], columns: Columns, rows: int) -> int:
    """Takes the rows of `old` out of the files in `staged`, which hold `rows` rows. Returns how many."""
    if not old:
        return 0
    new = list_files(str(staged), DEFAULTS)
    if all(any(filecmp.cmp(file.path, each.path, False) for each in old) for file in new) and (
        len(new) <= len(old)
    ):
        shutil.rmtree(staged)
        return rows
    hashes = [_hashes(file, columns) for file in new]
    repeated = find_repeats([_hashes(file, columns) for file in old], np.concatenate(hashes))
    for file, own in zip(new, np.split(repeated, np.cumsum([*map(len, hashes)])[:-1]), strict=True):
        if own.all():
            os.unlink(file.path)
        elif own.any():
            _keep_only(~own, file, columns)
    return int(repeated.sum())


def find_repeats(files: list[np.ndarray], new: np.ndarray) -> np.ndarray:
    """Which of the new rows the files hold already. Rows are given as hashes.

    A row that the files hold twice and the cut three times is new once. In a log with coarse times and few
    columns, different events may also be equal rows. If that explains the matches, only rows that come in
    the same order in both are taken for an overlap.
    """
    old = np.sort(np.concatenate(files))
    order = np.argsort(new, kind="stable")
    ordered, repeated = new[order], np.zeros(len(new), bool)
    held = np.searchsorted(old, ordered, "right") - np.searchsorted(old, ordered)
    repeated[order] = _equal_before(ordered) < held
    matches, equal_pairs = int(repeated.sum()), int(_equal_before(old).sum() + _equal_before(ordered).sum())
    if not matches or not equal_pairs:
        return repeated
    chance = 2 * equal_pairs / (len(old) * (len(old) - 1) + len(new) * (len(new) - 1))  # of two equal events
    if _is_excess(matches, chance * len(old) * len(new)) or _holds_all(matches, old, ordered):
        return repeated
    repeated[:] = False
    for start, stop, places in _shared_runs(files, new):
        if places * chance ** (stop - start) < _MOST_CHANCE:
            repeated[start:stop] = True
    return repeated


def _is_excess(found: int, expected: float) -> bool:
    """Whether so many matches are beyond chance, by Chernoff's bound for a Poisson count."""
    log_chance = found * math.log(expected / found) + found - expected
    return found > _LEAST_EXCESS * expected and log_chance < math.log(_MOST_CHANCE)


def _holds_all(matches: int, old: np.ndarray, new: np.ndarray) -> bool:
    """Whether one log holds all rows of the other, and not because it holds nearly every possible row."""
    smaller, larger = sorted((old, new), key=len)
    # The share of rows that are there only once estimates how often a fresh event is none of them.
    unseen = int(np.count_nonzero(np.unique(larger, return_counts=True)[1] == 1)) / len(larger)
    return matches == len(smaller) and (matches == len(larger) or (1 - unseen) ** matches < _MOST_CHANCE)


def _shared_runs(files: list[np.ndarray], new: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The runs of new rows that the files hold in the same order, and in how many places each was sought."""
    new_bytes = new.tobytes()
    if (old := np.concatenate(files)).tobytes().find(new_bytes) >= 0:
        yield 0, len(new), len(old)
    for number, file in enumerate(files):
        if (start := new_bytes.find(file.tobytes()) // new.itemsize) >= 0:
            yield start, start + len(file), len(new)
        yield len(new) - _overlap(new, file), len(new), 1
        # A log that grows has left one more file at each cut, perhaps among those of other logs.
        stop = _overlap(file, new)
        for later in files[number + 1 :] if stop else ():
            stop += len(later) * np.array_equal(later, new[stop : stop + len(later)])
        yield 0, stop, 1


def _equal_before(ordered: np.ndarray) -> np.ndarray:
    return np.arange(len(ordered)) - np.searchsorted(ordered, ordered)


def _overlap(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the longest run with which `first` ends and `second` begins."""
    sizes = np.arange(min(len(first), len(second)), 0, -1)
    for at in range(16):  # a few comparisons of all candidates at once leave hardly any
        undecided = np.minimum(at, sizes - 1)
        sizes = sizes[first[len(first) - sizes + undecided] == second[undecided]]
    return next((int(size) for size in sizes if np.array_equal(first[-size:], second[:size])), 0)


def _hashes(file: DataFile, columns: Columns) -> np.ndarray:
    with open_log(file, columns) as log:
        return np.concatenate([np.empty(0, np.uint64), *([log.hashes() for _ in log.times()] if log else ())])


def _keep_only(wanted: np.ndarray, file: DataFile, columns: Columns) -> None:
    appended, at = Path(f"{file.path}.tmp"), 0
    with open_log(file, columns) as log, appended.open("wb") as rows:
        assert log
        for times in log.times():
            if len(which := np.flatnonzero(wanted[at : at + len(times)])):
                rows.write(log.rows(which))
            at += len(times)
    log.finish(appended, Path(file.path))
    appended.unlink()
