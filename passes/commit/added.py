"""The columns that were added to a trained model, and a sample of their recent values.

Callers of the model may not send such a column yet. Serving then stands values of the sample in for it.
"""

from contextlib import suppress
from itertools import islice

import numpy as np

from ps_trainer.arrays import Arrays
from ps_trainer.data.erased import Erased, without_erased
from ps_trainer.data.features.subsets import Rearrangement, made_from
from ps_trainer.data.reader import Reader
from ps_trainer.data.rows import Rows
from ps_trainer.data.splits import Split
from ps_trainer.errors import OutageError, UserError
from ps_trainer.spec import Dataset, DataSpec

_SAMPLE_ROWS = 512
_MOST_SPLITS, _MOST_BLOCKS = 16, 64  # that are read in one pass


def added_columns(old: DataSpec, new: DataSpec) -> tuple[str, ...]:
    """The columns of `new` that some caller of `old` has never had to send."""
    return tuple(sorted(new.feature_columns - old.feature_columns.difference(old.added)))


def carried_sample(stored: Arrays | None, old: DataSpec, new: DataSpec) -> Rows | None:
    """A checkpoint's sample, for the features of a config that may have changed since."""
    if not (stored and new.added):
        return None
    return Rearrangement(made_from(new, new.added), made_from(old, old.added))(Rows.from_arrays(stored))


def renewed_sample(
    sample: Rows | None, data: Dataset, splits: list[Split], seed: int, erased: Erased
) -> Rows | None:
    """Draws rows from the splits, by their weights. If these have too few, earlier rows stay."""
    reader, draws = Reader(data, batch_size=1, training=False), np.random.default_rng(seed)
    narrowed, parts, lots = Rearrangement(made_from(data, data.added), data), [], []
    chosen = draws.permutation(len(splits))[:_MOST_SPLITS]
    for split in (splits[at] for at in chosen):
        with suppress(UserError, OutageError):  # the pass is trained, so a file that is gone is no fault
            for block in islice(reader.peek(split, split.size), _MOST_BLOCKS // len(chosen)):
                rows = without_erased(block, data, erased)
                weights = 1 if rows.weights is None else rows.weights.clip(1e-30)
                drawn = draws.exponential(size=len(rows)) / weights
                lowest = drawn.argsort()[:_SAMPLE_ROWS]
                parts.append(Rows.from_arrays(narrowed(rows.take(lowest)).to_arrays()))
                lots.append(drawn[lowest])
    if sample:
        parts.append(sample)
        lots.append(np.full(len(sample), np.inf))
    if not any(parts):
        return None
    return Rows.concat(parts).take(np.concatenate(lots).argsort(kind="stable")[:_SAMPLE_ROWS])
