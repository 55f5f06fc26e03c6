"""Keeps erased ids from coming back when the data that holds them is read again."""

import re

import numpy as np

from ps_trainer.data.rows import Rows, SplitBatch
from ps_trainer.spec import DataSpec, SparseSpec

Erased = dict[str, np.ndarray]
"""By column, the sorted fingerprints of the ids that were erased."""

_QUOTE = re.compile(r'(\b[Ll]ine \d+: (?:column "[^"\n]*" )?).*')
_NOT_SHOWN = "(not shown, since it may hold ids)"


def fingerprints(ids: np.ndarray) -> np.ndarray:
    """A hash that tells whether an id is among some. Adding the id at the end keeps it from being inverted.

    Outputs store these, so they can never change.
    """
    mixed = ids
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53, 0xD6E8FEB86659FD93):
        mixed = (mixed + np.uint64(factor)) * np.uint64(factor)
        mixed ^= mixed >> np.uint64(32)
    return mixed + ids


def is_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Unlike `np.isin`, this does not sort `ordered` again at each call."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered.take(ordered.searchsorted(values), mode="clip") == values


def holds_ids(feature: SparseSpec) -> bool:
    """Whether its ids are the values of its column."""
    return not (feature.cross or feature.buckets)


def rows_with_erased(rows: Rows, data: DataSpec, erased: Erased) -> np.ndarray:
    """For each row, whether one of its features holds an erased id."""
    found = np.zeros(len(rows), bool)
    for number, feature in enumerate(data.sparse):
        if holds_ids(feature) and feature.column_name in erased:
            places, offsets = rows.places_of(np.arange(len(rows)) * rows.features + number)
            hits = np.flatnonzero(is_among(fingerprints(rows.ids[places]), erased[feature.column_name]))
            found[offsets.searchsorted(hits, side="right") - 1] = True
    return found


def without_erased(rows: Rows, data: DataSpec, erased: Erased) -> Rows:
    found = rows_with_erased(rows, data, erased) if erased else None
    return rows.take(np.flatnonzero(~found)) if found is not None and found.any() else rows


def screened(batch: SplitBatch, data: DataSpec, erased: Erased | None) -> SplitBatch:
    """Leaves rows out of a batch that is cut already, so that the positions in a split stay valid."""
    if not erased:
        return batch
    rows = without_erased(batch.rows, data, erased)
    count = len(batch.rows) - len(rows)
    return batch._replace(
        rows=rows,
        left_out={**batch.left_out, "erased": count} if count else batch.left_out,
        bad_samples=tuple(each._replace(reason=unquoted_reason(each.reason)) for each in batch.bad_samples),
    )


def unquoted(text: str) -> str:
    """A message with the place and the column of each bad row, but not what the row holds.

    A bad row could not be read, and is quoted only in part, so there is no telling whose it is.
    """
    return _QUOTE.sub(rf"\1{_NOT_SHOWN}", text)


def unquoted_reason(reason: str) -> str:
    return unquoted(f"line 0: {reason}").removeprefix("line 0: ")
