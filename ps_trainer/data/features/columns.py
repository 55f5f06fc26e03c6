"""The columns that a config reads, and where each one's values go."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from typing import Any
from urllib.parse import unquote

import numpy as np
import xxhash

from ps_trainer.config.problems import nearest
from ps_trainer.data.cells.block import UNUSED, Block, Fault, rows_per_block
from ps_trainer.data.cells.ids import AS_TEXT, BY_VALUE, TYPES, UNTYPED, id_of_word, rule_of
from ps_trainer.data.features.lists import ALL_LISTS, SQUARE_LISTS
from ps_trainer.data.rows import NO_VALUE
from ps_trainer.errors import UserError
from ps_trainer.spec import DataSpec, LabelSpec, SparseSpec

# What a column of numbers must hold.
FEATURE, CLASS, GRADE, TARGET, WEIGHT = range(5)

_USUAL_LABELS = ("label", "click", "clicked")

# The fast path for a column's cells. A cell that does not fit it takes the general path.
NO_SHORTCUT, ONE_ID, ONE_NUMBER = range(3)

COLUMN = np.dtype(
    [
        ("separator", "u8"),
        ("separator_size", "u4"),
        ("in_pieces", "u4"),  # whether one cell may hold several values
        ("place", "i4"),  # where its first number goes among the numbers of a row
        ("size", "u4"),  # numbers per row
        ("role", "u4"),
        ("field", "i4"),  # its place among the columns that are read as ids
        ("shortcut", "u2"),
        ("rule", "u2"),  # of its ids: its type, and whether they go by value
        ("type", "u2"),  # of its ids
        ("weight_separator", "u2"),
        ("optional", "u4"),  # whether a label may be empty
        ("given", "i4"),  # the place of the label that must be 1 for this one to exist
        ("is_late", "u2"),  # whether a 1 in this label marks a row that repeats an earlier one
        ("keeps_gaps", "u2"),  # whether a missing item of a list of ids keeps its place
    ]
)


class MissingColumnError(UserError):
    def __init__(self, message: str, column: str = "", present: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.column, self.present = column, present


class Columns:
    """A column may be read as numbers, as ids, as text to keep, or as several of these."""

    def __init__(self, data: DataSpec, *, labelled: bool = True) -> None:
        self.data = data
        self.implies_label = labelled and any(label.implied for label in data.labels)
        labels = data.labels if labelled and not self.implies_label else ()
        self.labels = tuple(label.name for label in labels)
        self.weight = data.weight if labelled else None
        by_name = {feature.name: feature for feature in data.sparse}
        self.parts = [
            [by_name.get(name) or SparseSpec(name=name) for name in feature.cross] or [feature]
            for feature in data.sparse
        ]
        """For each sparse feature, the features that it crosses, or else only itself."""
        parts = [part for feature in self.parts for part in feature]
        numbers = [(label.name, 1, _role(label)) for label in labels]
        numbers += [(self.weight, 1, WEIGHT)] if self.weight else []
        numbers += [(feature.column_name, feature.size, FEATURE) for feature in data.dense]
        numbers += [(part.column_name, 1, FEATURE) for part in parts if part.buckets]
        self.breakdown = data.breakdown if labelled else ()
        of_features = [part.column_name for part in parts if not part.buckets]
        self.id_names = list(dict.fromkeys([*of_features, *self.breakdown]))
        self.names = list(dict.fromkeys([name for name, _, _ in numbers] + self.id_names + list(data.keep)))
        self.index = {name: index for index, name in enumerate(self.names)}
        if len(self.names) >= 1 << 16:
            raise UserError(f"data: reads {len(self.names):,} columns, more than the limit of 65,535")
        self.folders: dict[str, str | None] = {}  # the columns whose value the file's path gives

        self.table = np.zeros(len(self.names), COLUMN)
        self.table["place"] = self.table["field"] = self.table["given"] = UNUSED
        self.width, self.block_rows = 0, rows_per_block(data.row_width)
        for name, size, role in numbers:
            self._add_numbers(name, size, role)
        for label in labels:
            self[label.name]["optional"], self[label.name]["is_late"] = label.optional, label.is_late
            self[label.name]["given"] = self[label.given]["place"] if label.given else UNUSED
        for field, name in enumerate(self.id_names):
            self[name]["field"] = field
        for feature in (*data.dense, *parts):
            if feature.separator:
                self._add_separator(feature.column_name, feature.separator.encode())
        self._add_id_rules([part for part in parts if not part.buckets])
        bracketed = [self.index[each.column_name] for each in (*data.dense, *parts) if each.brackets]
        self.expects_lists = bool(bracketed)
        reads_values = (self.table["rule"] >= BY_VALUE) & (self.table["type"] != AS_TEXT)
        self.has_lists = (SQUARE_LISTS * (reads_values & (self.table["place"] == UNUSED))).astype(np.uint8)
        self.has_lists[bracketed] = ALL_LISTS
        for feature, own in zip(data.sparse, self.parts, strict=True):
            for part in own if feature.sequence and data.keeps_gaps else ():
                self[part.column_name]["keeps_gaps"] = not part.buckets
        self.cuts_ids = any(self[name]["in_pieces"] for name in self.id_names)
        as_ids, as_numbers = self.table["field"] != UNUSED, self.table["place"] != UNUSED
        is_simple = (as_ids != as_numbers) & (self.table["separator_size"] == 0) & (not data.missing_words)
        is_simple &= (self.table["type"] <= AS_TEXT) & (self.table["weight_separator"] == 0)
        self.table["shortcut"] = np.where(is_simple, np.where(as_ids, ONE_ID, ONE_NUMBER), NO_SHORTCUT)
        hashes = [xxhash.xxh64_intdigest(text.strip().encode()) for text in data.missing_words]
        self.missing_words = np.array(hashes, np.uint64)
        self.missing_numbers = np.array(_as_numbers(data.missing_words) if data.missing_by_value else [])
        words = data.missing_words if data.ids_by_value else ()
        ids = [id_of_word(word, rule_of(type_, True)) for type_ in TYPES for word in words]
        self.missing_ids = np.array([NO_VALUE if each is None else each for each in ids], np.uint64)
        self.missing_ids = self.missing_ids.reshape(len(TYPES), len(words))

    @classmethod
    def as_ids(cls, names: Sequence[str], **keys: Any) -> "Columns":
        """Reads every named column as ids, when there is no config. The first is the label."""
        data = DataSpec(tuple(map(LabelSpec, names[:1])), sparse=tuple(map(SparseSpec, names)), **keys)
        return cls(data, labelled=False)

    def for_file(self, path: str) -> "Columns":
        """Adds the columns that the folders of a path give, as `country=de/` does."""
        given = {loosely(name): value for name, value in folder_columns(path).items()}
        if not given:
            return self
        columns = copy(self)
        columns.folders = {name: given[loosely(name)] for name in self.names if loosely(name) in given}
        return columns

    def __getitem__(self, name: str) -> np.void:
        return self.table[self.index[name]]

    def find(self, header: Sequence[str], place: str) -> np.ndarray:
        """Maps each name of a header to its column, or to UNUSED. Spaces and letter case may differ."""
        self.refuse_forgotten_label(header, place)
        found = np.array([self.index.get(name, UNUSED) for name in header], np.int64)
        if len(set(header)) == len(header) and np.count_nonzero(found != UNUSED) == len(self.names):
            return found
        found[:] = UNUSED
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(header):
            positions.setdefault(loosely(name), []).append(position)
        for column, name in enumerate(self.names):
            alike = [at for at in positions.get(loosely(name), ()) if header[at] not in self.index]
            matches = [at for at in positions.get(loosely(name), ()) if header[at] == name] or alike
            if len(matches) > 1:
                raise UserError(f'{place}: {len(matches)} columns are named "{name}"; rename all but one')
            if not matches and name in self.folders:
                continue
            if not matches or found[matches[0]] != UNUSED:
                problem = f'{place}: there is no column "{name}"; {suggest(name, header)}'
                raise MissingColumnError(problem, name, header)
            found[matches[0]] = column
        return found

    def refuse_forgotten_label(self, header: Sequence[str], place: str) -> None:
        for name in header if self.implies_label else ():
            if loosely(name) in _USUAL_LABELS and loosely(name) not in map(loosely, self.names):
                raise UserError(
                    f'{place}: has the column "{name}", but without data.label every row is a positive; '
                    "name it in data.label, or in data.keep if it is no label"
                )

    def header_of(self, names: Sequence[str], width: int) -> tuple[str, ...]:
        """Names the fields of a file without a header. A file to score may lack the labels and the weight."""
        for absent in self.data.label_names, (*self.data.label_names, self.data.weight):
            rest = tuple(name for name in names if name not in absent or name in self.index)
            if len(rest) == width:
                return rest
        return tuple(names)

    def explain(self, block: Block, index: int) -> str:
        """Says why a row is bad."""
        row = block.rows[index]
        fault, detail, shown = list(Fault)[row["fault"]], int(row["detail"]), block.text_at_fault(index)
        if fault < Fault.NESTED:
            slots = self.data.columns or ()
            return fault.words.format(text=shown, detail=detail, slot="".join(slots[detail : detail + 1]))
        size = self.table[detail]["size"]
        reason = fault.words.format(text=shown, size=f"{size} numbers" if size > 1 else "one number")
        if fault == Fault.EMPTY and self.names[detail] in self.labels:
            reason += "; if this label may be unknown, give it `optional: true` or `given` in data.label"
        return f'column "{self.names[detail]}" {reason}'

    def _add_numbers(self, name: str, size: int, role: int) -> None:
        column = self[name]
        if column["place"] == UNUSED:
            column["place"], column["size"], column["role"] = self.width, size, role
            column["in_pieces"] = size > 1
            self.width += size
        elif column["size"] != size:
            raise UserError(
                f'data: column "{name}" is read as {column["size"]} numbers and as {size}; pick one'
            )

    def _add_id_rules(self, parts: list[SparseSpec]) -> None:
        """Features that read ids from one column all get the rules that any of them sets."""
        self.table["type"] = AS_TEXT  # so that only the columns of features are warned of
        for part in parts:
            self[part.column_name]["type"] = UNTYPED
        for part in parts:
            column = self[part.column_name]
            rules = {"type": TYPES.index(part.type), "weight_separator": ord(part.weight_separator or "\0")}
            for key, value in rules.items():
                if value and column[key] not in (0, value):
                    raise UserError(
                        f'data: column "{part.column_name}" is given two values of {key}; pick one'
                    )
                column[key] = value or column[key]
        self.table["rule"] = self.table["type"]
        for part in parts if self.data.ids_by_value else ():
            self[part.column_name]["rule"] |= BY_VALUE

    def _add_separator(self, name: str, separator: bytes) -> None:
        column, value = self[name], int.from_bytes(separator, "little")
        if column["separator_size"] and column["separator"] != value:
            raise UserError(f'data: column "{name}" is given two different separators; pick one')
        column["separator"], column["separator_size"], column["in_pieces"] = value, len(separator), True


def _role(label: LabelSpec) -> int:
    return TARGET if label.is_regression else GRADE if label.is_graded else CLASS


def _as_numbers(words: Sequence[str]) -> list[float]:
    """The values of the words that are numbers. One such as `007` or `1_0` is only a text."""
    numbers = []
    for word in words:
        with suppress(ValueError):
            if "_" not in word and not re.match(r"\s*[-+]?0\d", word):
                numbers.append(float(word))
    return numbers


def folder_columns(path: str) -> dict[str, str | None]:
    """Reads the folders in a file's path that Hive, Spark and DuckDB name after a column and its value."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in path.split("/")[:-1] if "=" in folder)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def loosely(name: str) -> str:
    """Drops letter case, spaces and underscores from a name, so that `User ID` matches `user_id`."""
    return "".join(name.replace("_", " ").replace("\ufeff", "").removeprefix("# ").casefold().split())


def suggest(name: str, present: Sequence[str]) -> str:
    if meant := nearest(name, present):
        return f'did you mean "{meant}"?'
    shown = ", ".join(name if name.isprintable() else ascii(name) for name in present[:20])
    return f"the names there are: {shown[:400]}{', ...' if len(present) > 20 else ''}"
