"""Counts the rows of each label's classes, good and bad, and finds labels that cannot be trusted."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from ps_trainer.spec import DataSpec

# What a row's label is. A good row has one of the first three, and a bad row one of the others.
POSITIVE, ZERO, MINUS_ONE = "positive", "zero", "minus_one"
BAD_POSITIVE, BAD_NEGATIVE = "bad_positive", "bad_negative"
MISSPELT = "misspelt"  # the label's own cell is what is wrong
UNREADABLE = "unreadable"  # the line is broken, and no label can be found in it

ClassCounts = Mapping[str, int]  # rows, by `key`

_FEW_ROWS = 10
_CHANCE = 1e-3


def key(label: str, kind: str) -> str:
    return f"{kind} {label}"


def count_good(data: DataSpec, labels: np.ndarray) -> Counter[str]:
    """`labels` still has -1 where the file has."""
    kinds = {POSITIVE: labels > 0, ZERO: labels == 0, MINUS_ONE: labels < 0}
    return count_kinds(data, kinds)


def count_kinds(data: DataSpec, kinds: dict[str, np.ndarray]) -> Counter[str]:
    """Each array says, by row and label, whether that label is of its kind."""
    return Counter(
        {
            key(label.name, kind): count
            for kind, marks in kinds.items()
            for at, label in enumerate(data.labels)
            if not label.is_regression and (count := int(np.count_nonzero(marks[:, at])))
        }
    )


def ambiguous_labels(data: DataSpec, counts: ClassCounts) -> Iterator[str]:
    """Says which labels hold both -1 and 0."""
    for name in data.label_names:
        if counts.get(key(name, MINUS_ONE)) and counts.get(key(name, ZERO)):
            yield (
                f'the label "{name}" holds both -1 and 0, so -1 may mean a negative or an unknown label. '
                'If it means unknown, set data.missing_words to ["-1"] and give the label `optional: true`. '
                "Otherwise write all negatives alike"
            )


def lost_classes(data: DataSpec, counts: ClassCounts) -> Iterator[str]:
    """Says which classes have lost too large a share of their rows, which would bias every score."""
    limit = max(math.sqrt(data.max_bad_rows), 0.1)
    for label in data.labels:
        kinds = POSITIVE, ZERO, MINUS_ONE, BAD_POSITIVE, BAD_NEGATIVE, MISSPELT, UNREADABLE
        positive, zero, minus_one, bad_positive, bad_negative, misspelt, unreadable = (
            counts.get(key(label.name, kind), 0) for kind in kinds
        )
        bad = bad_positive + bad_negative + misspelt
        rows = positive + zero + minus_one + bad
        # A broken line is not held against a later label, which may rightly have no positives in a pass.
        broken = unreadable if label is data.labels[0] else 0
        for name, good, lost, maybe in (
            ("positive", positive, bad_positive, broken),
            ("negative", zero + minus_one, bad_negative, 0),
        ):
            if _is_large_share(good, lost, limit) and _chance(rows, bad, good + lost, lost) < _CHANCE:
                yield f'{lost:,} of the {good + lost:,} {name} rows of the label "{label.name}" are bad'
            elif misspelt and _is_large_share(good, lost + misspelt, _limit_for(misspelt, limit)):
                yield (
                    f'{misspelt:,} rows have no valid label "{label.name}", '
                    f"and only {good:,} are {name}, so those may be {name} too"
                )
            elif maybe > 2 and _is_large_share(good, lost + maybe, max(limit, 0.5)):
                yield (
                    f"{maybe:,} lines are broken, and only {good:,} rows of the label "
                    f'"{label.name}" are {name}, so those lines may be {name} too'
                )


def _is_large_share(good: int, lost: int, limit: float) -> bool:
    return lost > 1 and lost > limit * (good + lost)


def _limit_for(misspelt: int, limit: float) -> float:
    """A few rows of unknown class must be a larger share, since they may as well be of the other class."""
    return limit if misspelt > _FEW_ROWS else max(limit, 1 / 3)


def _chance(rows: int, bad: int, size: int, lost: int) -> float:
    """How likely `bad` rows, drawn blindly from `rows`, include `lost` or more of a class of `size` rows."""

    def log_choices(among: int, chosen: int) -> float:
        return math.lgamma(among + 1) - math.lgamma(chosen + 1) - math.lgamma(among - chosen + 1)

    if lost * rows <= bad * size:
        return 1.0
    # Above the mean the terms fall so fast that the first thousand are nearly the whole sum.
    return sum(
        math.exp(log_choices(size, hits) + log_choices(rows - size, bad - hits) - log_choices(rows, bad))
        for hits in range(lost, min(bad, size, lost + 1000) + 1)
    )
