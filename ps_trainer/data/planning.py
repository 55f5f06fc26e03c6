"""Chooses how the files of a pass are cut for training.

A worker shuffles the rows of one split. That is enough if all splits are alike, as they are in most logs, and
each can then be one stretch of one file, which is the fastest to read. If the labels at some places in the
files differ from those at others, each split is made of parts from all over the files instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from operator import attrgetter

import numpy as np

from ps_trainer import progress
from ps_trainer.data.files import DataFile
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import Split, cut
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset

_PLACES, _MORE_PLACES = 16, 256  # where labels are read: at first, and if all of those are 0
_PLACES_FOR_OWN_CODE = 3  # `data.reader` and `data.command` may work through a whole file for its first rows
_PLACE_BYTES = 128 << 10
# The parts of a split: if both classes are common, and if one may fill as little as a thousandth of the pass.
_FEW_PARTS, _MANY_PARTS = 32, 1024
_COMMON_SHARE = 0.2


def training_splits(
    files: Sequence[DataFile], data: Dataset, seed: int, max_batches: int | None = None
) -> list[Split]:
    splits = cut(files, data, max_batches=max_batches)
    if not data.shuffle or len(splits) < 2:
        return splits
    parts = _parts_needed([file for file in files if file.size], data)
    return cut(files, data, seed=seed, parts=parts, max_batches=max_batches) if parts > 1 else splits


def _parts_needed(files: list[DataFile], data: Dataset) -> int:
    reader = Reader(data.replace(keep=()), batch_size=1, training=False)
    for count in [_PLACES_FOR_OWN_CODE] if data.reader or data.command else [_PLACES, _MORE_PLACES]:
        if not (samples := list(_first_labels(reader, _places(files, data, count)))):
            return 1
        first = np.concatenate(samples)[:, 0]
        if np.nan_to_num(first).any():
            break
    by_label = ([labels[:, at] for labels in samples] for at in range(len(data.labels)))
    needed = max(map(_parts_for, by_label, data.regressions))
    # If one class was seen nowhere, it may lie all together somewhere else.
    if not data.regressions[0] and len(values := np.unique(first[~np.isnan(first)])) == 1:
        return max(needed, _FEW_PARTS if values[0] else _MANY_PARTS)
    return needed


def _places(files: list[DataFile], data: Dataset, count: int) -> list[Split]:
    """Evenly spaced pieces of the files, and the smallest file, which is where a rare class would be kept."""
    size = max(sum(file.size for file in files) / count, _PLACE_BYTES / 8)
    pieces = cut(files, data.replace(split_mb=size / 2**20))
    chosen = [pieces[at] for at in np.linspace(0, len(pieces) - 1, count).round().astype(int)]
    return list(dict.fromkeys([*chosen, min(pieces, key=attrgetter("file_size"))]))


def _first_labels(reader: Reader, places: list[Split]) -> Iterator[np.ndarray]:
    for place in places:
        # A file that cannot be read is reported by the worker that gets it.
        with progress.working(), suppress(UserError), closing(reader.peek(place, _PLACE_BYTES)) as pieces:
            if rows := next(pieces, None):
                yield rows.labels


def _parts_for(samples: list[np.ndarray], is_regression: bool) -> int:
    """Compares one label's means at the places, by the share of its variance that lies between them."""
    known = [each[~np.isnan(each)].astype(np.float64) for each in samples]
    known = [each if is_regression else np.sign(each) for each in known if len(each)]
    if len(known) < 2 or not (values := np.concatenate(known)).var():
        return 1
    mean = values.mean()
    chi_square = sum(len(each) * (each.mean() - mean) ** 2 for each in known) / values.var()
    if chi_square < 4 * len(known) + 20:  # within what chance gives
        return 1
    between = (chi_square - len(known)) / len(values)
    if is_regression:
        return _FEW_PARTS if between > 0.3 else 1
    # A rate that drifts stays under this limit, which is a standard deviation of 0.7 times the rate.
    rare = min(mean, 1 - mean)
    if between * (1 - rare) < 0.5 * rare:
        return 1
    return _FEW_PARTS if rare >= _COMMON_SHARE and len(known) >= _PLACES else _MANY_PARTS
