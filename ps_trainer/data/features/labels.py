"""Turns the numbers of the label columns into labels, and counts their classes."""

from collections import Counter
from functools import cached_property

import numpy as np

from ps_trainer.data import classes
from ps_trainer.data.cells.block import Block, Fault
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.features.convert import convert
from ps_trainer.spec import DataSpec, LabelSpec


class LabelReader:
    def __init__(self, columns: Columns) -> None:
        self._data, self._is_read = columns.data, bool(columns.labels)
        self._has_classes = ~np.array(self._data.regressions, bool)
        names = self._data.label_names
        self._given = [names.index(each.given) if each.given else None for each in self._data.labels]
        self._late = [at for at, each in enumerate(self._data.labels) if each.is_late]

    def finish(self, labels: np.ndarray, *, has_repeats: bool) -> Counter[str]:
        """Makes -1 a 0, and labels that do not count NaN, in place. Returns the counts of the classes."""
        if not self._is_read:
            return Counter()
        if self._late:
            self._settle_late(labels, has_repeats)
        counts = classes.count_good(self._data, labels)
        labels[(labels < 0) & self._has_classes] = 0
        return counts

    def count_bad(self, block: Block) -> Counter[str]:
        """Reads the labels of a block's bad rows once more, without their other cells."""
        is_bad, width = block.rows["fault"] > Fault.BLANK, len(self._data.labels)
        if not self._is_read or not is_bad.any():
            return Counter()
        owners = np.repeat(np.arange(len(is_bad)), np.diff(block.rows["cells_stop"], prepend=0))
        is_wanted = is_bad[owners] & (block.cells["column"] < width)  # the labels are the first columns
        rows = block.rows[is_bad]
        is_blamed = (rows["fault"] >= Fault.NESTED)[:, None] & (rows["detail"][:, None] == np.arange(width))
        rows["cells_stop"] = np.bincount(owners[is_wanted], minlength=len(is_bad))[is_bad].cumsum()
        rows["fault"] = Fault.NONE
        labels = np.full((len(rows), width), np.nan, np.float32)
        numbers = convert(block._replace(cells=block.cells[is_wanted], rows=rows), self._labels_only).numbers
        labels[rows["fault"] == Fault.NONE] = numbers
        kinds = {
            classes.BAD_POSITIVE: labels > 0,
            classes.BAD_NEGATIVE: labels <= 0,
            classes.MISSPELT: is_blamed,
            classes.UNREADABLE: np.isnan(labels) & ~is_blamed.any(axis=1, keepdims=True),
        }
        return classes.count_kinds(self._data, kinds)

    @cached_property
    def _labels_only(self) -> Columns:
        data = self._data
        labels = tuple(LabelSpec(each.name, True, each.given, losses=each.losses) for each in data.labels)
        return Columns(
            DataSpec(labels, missing_words=data.missing_words, missing_by_value=data.missing_by_value)
        )

    def _settle_late(self, labels: np.ndarray, has_repeats: bool) -> None:
        """A row in which a late label is 1 repeats an earlier row, whose labels have counted already.

        What is new in it is that label, and the labels that are given it.
        """
        is_new = np.zeros(labels.shape, bool)
        is_new[:, self._late] = labels[:, self._late] == 1
        is_repeat = is_new.any(axis=1, keepdims=True)
        for at in self._late:
            if (given := self._given[at]) is not None:
                labels[labels[:, given] <= 0, at] = np.nan
            while given is not None:  # a late label that this one is given had a repeat of its own
                is_new[:, given] &= ~is_new[:, at]
                given = self._given[given]
        for at, given in enumerate(self._given):
            if given is not None:
                is_new[:, at] |= is_new[:, given]
        if has_repeats:
            labels[is_repeat & ~is_new] = np.nan
