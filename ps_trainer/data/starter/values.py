"""Guesses how a column's values are written: as lists, with weights, as booleans or as floats."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ps_trainer.data.cells.block import CELL, ROW, Block
from ps_trainer.data.cells.intrinsics import PADDING, padded
from ps_trainer.data.features.lists import ALL_LISTS, split_lists
from ps_trainer.data.starter.sample import Cells, cells_by_row

NANS = {"nan", "NaN", "NAN", "-nan"}
_MISSING = NANS | {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NULL", "null", "None", "\\N", "?"}
_MISSING |= {"inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"}  # as a division by zero leaves them
_TRUTHS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_PADDING = re.compile(r"(0|-1)(\.0+)?|[<\[_]*pad(ding)?[>\]_]*", re.IGNORECASE)
_SEPARATORS = ("::", "|", "^", "\x02", ";", ",", " ")
_WEIGHT = re.compile(r"([:=]) ?(-?\d*\.?\d+(?:[eE][-+]?\d+)?)$")
_EXPONENT = re.compile(r"-?(\d)(?:\.(\d+?)0*[eE]\+?|[eE]\+)0*(\d{1,2})")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}|\d\d?[ -][A-Z][a-z]{2}[ -]\d{4}")


@dataclass
class Column:
    name: str
    cells: Cells  # with lists cut into their items, and without weights and missing values
    sizes: set[int]  # the lengths of its lists, in which a missing value keeps its place
    keys: dict[str, Any]  # the feature's settings that are needed to read it
    missing_words: set[str]

    @cached_property
    def values(self) -> list[str]:
        return [value for cell in self.cells for value in cell]

    @cached_property
    def numbers(self) -> list[float]:
        return [number for number in map(as_number, self.values) if number is not None]

    @property
    def is_numeric(self) -> bool:
        return bool(self.values) and len(self.numbers) >= 0.99 * len(self.values)

    @property
    def holds_times(self) -> bool:
        return holds_times(self.values)

    @property
    def holds_classes(self) -> bool:
        return mostly(number in (0, 1, -1) for number in self.one_number_each())

    @property
    def padding(self) -> str | None:
        """The id that fills lists up: it stands in runs at one end of them, and hardly anywhere else."""
        if self.sizes == {1} or not all(number.is_integer() for number in self.numbers):
            return None
        for word in sorted(filter(_PADDING.fullmatch, set(self.values))):
            lists = [(cell, cell.count(word)) for cell in self.cells if word in cell]
            counts = [count for cell, count in lists if count < len(cell)]
            if len(counts) < 0.1 * len(self.cells) or max(counts) < 2:
                continue
            ends = [cell[-count:] for cell, count in lists], [cell[:count] for cell, count in lists]
            if any(mostly(set(run) == {word} for run in runs) for runs in ends):
                return word
        return None

    def one_number_each(self) -> np.ndarray:
        """Returns each row's number or boolean as a float, and NaN for a row without exactly one."""
        texts = [cell[0] if len(cell) == 1 else "" for cell in self.cells]
        return np.array([_TRUTHS.get(text.lower(), as_number(text)) for text in texts], np.float64)

    def id_type(self, is_stored_with_point: bool) -> str | None:
        """Names the `type` under which all spellings of these values are one id, if there can be several."""
        words = {value.lower() for value in self.values}
        if words & {"true", "false"} or words in ({"t", "f"}, {"y", "n"}, {"yes", "no"}):
            return "boolean"
        if self.is_numeric and set(self.numbers) == {0, 1}:
            return "boolean"
        has_points = is_stored_with_point or any("." in word for word in words)
        return "number" if (self.is_numeric and has_points) or any(map(_is_exponent, words)) else None

    def has_lost_digits(self, exact_up_to: int | None) -> bool:
        """Whether whole numbers went through a float that was too narrow, or were printed too briefly."""
        floats = self.numbers if exact_up_to else [as_number(v) or 0 for v in self.values if "." in v]
        inexact = sum(abs(number) >= (exact_up_to or 2**53) for number in floats)
        if self.is_numeric and inexact > 0.01 * len(self.values):
            return True
        large = np.array([number for number in set(floats) if 2**24 < number < 2**53])
        if len(large) >= 20 and (large.astype(np.float32) == large).all():
            return True
        printed = [match for value in set(self.values) if (match := _EXPONENT.fullmatch(value))]
        return len(printed) >= 10 and mostly(2 <= len(each[2] or "") < int(each[3]) for each in printed)


def read_column(name: str, cells: Cells, may_hold_lists: bool) -> Column:
    keys: dict[str, Any] = {}
    missing = {value for cell in cells for value in cell} & _MISSING
    values = [value for cell in cells for value in cell if value not in missing]
    if may_hold_lists and not holds_times(values):
        if 2 * sum(value[:1] + value[-1:] in ("[]", "()", "{}") for value in values) > len(values):
            keys["brackets"], cells = True, _split_brackets(cells)
        elif all(len(cell) <= 1 for cell in cells) and (separator := separator_of(values)):
            keys["separator"] = separator
            cells = [[item.strip() for value in cell for item in value.split(separator)] for cell in cells]
        if mark := _weight_separator(cells):
            keys["weight_separator"] = mark
            cells = [[_WEIGHT.sub("", value) for value in cell] for cell in cells]
    present = [[value for value in cell if value and value not in _MISSING] for cell in cells]
    sizes = {len(cell) for cell, own in zip(cells, present, strict=True) if own}
    return Column(name, present, sizes, keys, missing)


def _split_brackets(cells: Cells) -> Cells:
    texts = [" ".join(cell).encode() for cell in cells]
    ends = PADDING + np.cumsum([0, *map(len, texts)])
    whole, rows = np.zeros(len(texts), CELL), np.zeros(len(texts), ROW)
    whole["start"], whole["stop"], rows["cells_stop"] = ends[:-1], ends[1:], np.arange(len(texts)) + 1
    block = Block(padded(b"".join(texts)), whole, rows, lambda: 1)
    items = split_lists(block, np.full(1, ALL_LISTS, np.uint8))
    return [row.get(0, []) for row, _ in cells_by_row(items)]


def separator_of(values: list[str]) -> str | None:
    """A comma or a space may be part of a name, so it counts only between codes or words that recur."""
    for separator in _SEPARATORS:
        joined = [value for value in values if separator in value]
        if len(joined) <= 0.05 * len(values):
            continue
        lists = [[item.strip() for item in value.split(separator) if item.strip()] for value in set(joined)]
        items = {_WEIGHT.sub("", item) for each in lists for item in each}
        has_spaces = any(" " in value for value in joined)
        are_codes = all(re.fullmatch(r"\S*\d\S*", item) for item in items)
        is_ragged = len(set(map(len, lists))) > 1 or len(joined) < len(values)
        are_numbers = all(as_number(item) is not None for item in items)
        if not has_spaces or 1.5 * len(items) < len(lists) or are_numbers or (are_codes and is_ragged):
            return separator
    return None


def _weight_separator(cells: Cells) -> str | None:
    """Takes `tag:0.5` for a weight, but not a time of day, a version such as `ios:17.1`, or `brand:1042`."""
    found = [_WEIGHT.search(value[-40:]) for cell in cells for value in cell if value not in _MISSING]
    if not mostly(map(bool, found)):
        return None
    weights = {match[2] for match in found if match}
    is_list, has_fractions = any(len(cell) > 1 for cell in cells), any("." in weight for weight in weights)
    are_counts = is_list and all(re.fullmatch(r"[1-9]\d?", weight) for weight in weights)
    if are_counts or (has_fractions and (is_list or len(weights) >= 20)):
        return next(match[1] for match in found if match)
    return None


def _is_exponent(text: str) -> bool:
    return bool(_EXPONENT.fullmatch(text)) and float(text).is_integer()


def holds_times(values: list[str]) -> bool:
    return mostly(bool(_DATE.match(value)) for value in values)


def as_number(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) and "_" not in text else None
    except ValueError:
        return None


def mostly(facts: Iterable[bool]) -> bool:
    """Checks that nearly all facts hold, so that a few bad rows do not change a guess."""
    seen = list(facts)
    return bool(seen) and sum(seen) >= 0.95 * len(seen)
