"""Finds the rows of a cut that an earlier cut has written to the same partition, and drops them."""

import filecmp
import os
import shutil
from pathlib import Path

import numpy as np

from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import DEFAULTS, DataFile, list_files
from ps_trainer.data.partition.logs import open_log

_LEAST_EXCESS = 3  # so many times more rows than chance explains must be there already
_MOST_CHANCE = 1e-3  # that the end of one log equals the start of another which does not overlap it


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
    columns, different events may also be equal rows. If that explains the matches, only a run of rows with
    which one log ends and the other begins is taken for an overlap.
    """
    old = np.sort(np.concatenate(files))
    order = np.argsort(new, kind="stable")
    ordered, repeated = new[order], np.zeros(len(new), bool)
    held = np.searchsorted(old, ordered, "right") - np.searchsorted(old, ordered)
    repeated[order] = _equal_before(ordered) < held
    matches = int(repeated.sum())
    if matches in (0, len(new), len(old)):
        return repeated
    pairs = (len(old) * (len(old) - 1) + len(new) * (len(new) - 1)) / 2
    chance = int(_equal_before(old).sum() + _equal_before(ordered).sum()) / pairs  # that two events are equal
    if matches > _LEAST_EXCESS * chance * len(old) * len(new):
        return repeated
    repeated[:] = False
    for file in files:
        if chance ** (head := _overlap(file, new)) < _MOST_CHANCE:
            repeated[:head] = True
        if chance ** (tail := _overlap(new, file)) < _MOST_CHANCE:
            repeated[len(new) - tail :] = True
    return repeated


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
