"""The ids to erase, as each table, pair and column of an output has them."""

import io
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from ps_trainer.config.problems import nearest
from ps_trainer.data.cells.ids import id_of_word
from ps_trainer.data.erased import fingerprints, holds_ids, is_among
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.sources.streams import decode
from ps_trainer.errors import UserError
from ps_trainer.spec import PAIR_TABLE, DataSpec, ModelSpec, SparseSpec
from ps_trainer.storage import describe
from ps_trainer.table.pairs import Pairs

_NONE = np.empty(0, np.uint64)


class Targets:
    """Features that share a table or a column with the named one hold the same ids, so they are included."""

    def __init__(self, specs: Sequence[ModelSpec], feature: str, words: Sequence[str]) -> None:
        """`specs` are those of all snapshots, since the features may have changed over time."""
        related = _related(specs, feature)

        @cache
        def ids_by(rule: int) -> np.ndarray:
            return np.array(list({id_of_word(word, rule) for word in words} - {None}), np.uint64)

        tables, columns, halves = (defaultdict[object, np.ndarray](lambda: _NONE) for _ in range(3))
        self.readers: dict[str, DataSpec] = {}
        """By column, a spec that reads only that column."""
        self._rules: dict[str, set[int]] = defaultdict(set)
        self.features, self.crosses = {each.name for each in related}, set[str]()
        for spec in specs:
            data, rules = spec.data, Columns(spec.data, labelled=False)
            for number, each in ((at, each) for at, each in enumerate(data.sparse) if each in related):
                column = each.column_name
                self._rules[column].add(rule := int(rules[column]["rule"]))
                self.readers.setdefault(column, _reading(data, column))
                tables[each.table_name] = np.union1d(tables[each.table_name], ids_by(rule))
                columns[column] = np.union1d(columns[column], ids_by(rule))
                for side, own in Pairs(spec).halves(number, ids_by(rule)):
                    halves[side] = np.union1d(halves[side], own)
            self.crosses |= {
                each.name for each in data.sparse if each.cross and data.columns_of(each) & columns.keys()
            }
        self._tables, self._columns, self._halves = tables, columns, halves
        self.fingerprints = {str(column): np.unique(fingerprints(ids)) for column, ids in columns.items()}
        self._found: set[int] = set()

    @property
    def found(self) -> int:
        """How many of the ids `find_keys` has met."""
        return len(self._found)

    def in_column(self, column: str | None) -> np.ndarray:
        return self._columns[column]

    def is_named(self, column: str, word: str) -> bool:
        """Whether this value of the column is one of the ids."""
        ids = {id_of_word(word, rule) for rule in self._rules.get(column, ())} - {None}
        return bool(is_among(np.array(list(ids), np.uint64), self.in_column(column)).any())

    def find_keys(self, ids: np.ndarray, tables: np.ndarray, names: Sequence[str]) -> np.ndarray:
        """For each key, whether it is to go. `tables` holds places in `names`."""
        found = np.zeros(len(ids), bool)
        for number, name in enumerate(names):
            if name == PAIR_TABLE:
                upper, lower = np.divmod(ids[own := tables == number], np.uint64(1 << 32))
                found[own] = is_among(upper, self._halves[0]) | is_among(lower, self._halves[1])
            elif name in self._tables:
                own = tables == number
                found[own] = is_among(ids[own], self._tables[name])
                self._found.update(ids[own & found].tolist())
        return found


def read_words(path: Path, specs: Sequence[ModelSpec], feature: str) -> list[str]:
    """Reads a file with one id a line. A line in quotes, as a CSV may have it, stands for both readings."""
    data, named = _named(specs, feature)[0]
    rule = int(Columns(data, labelled=False)[named.column_name]["rule"])
    try:
        with path.open("rb") as file:
            text = io.TextIOWrapper(decode(file, None)[1], "utf-8-sig").read()
    except UnicodeError:
        text = "\0"
    except Exception as error:  # each kind of compression has errors of its own
        raise UserError(
            f"{path}: cannot be read ({describe(error)}); name a file with one id a line"
        ) from None
    if "\0" in text:
        raise UserError(f"{path}: is not text in UTF-8; save it so, with one id a line")
    words: list[str] = []
    for number, word in enumerate(map(str.strip, text.split("\n")), 1):
        readings = [word, word[1:-1].replace('""', '"')] if word[:1] == word[-1:] == '"' else [word]
        if readings[-1] and id_of_word(readings[-1], rule) is None:
            raise UserError(
                f'{path} line {number}: is no id of "{feature}", since it has lost digits or does not fit 64 '
                "bits; write it as the data does"
            )
        words += filter(None, readings)
    if not words:
        raise UserError(f"{path}: holds no id; write one a line")
    return words


def _named(specs: Sequence[ModelSpec], name: str) -> list[tuple[DataSpec, SparseSpec]]:
    every = [(spec.data, each) for spec in specs for each in spec.data.sparse if holds_ids(each)]
    if named := [(data, each) for data, each in every if each.name == name]:
        return named
    names = list(dict.fromkeys(each.name for _, each in every))
    meant = nearest(name, names)
    fix = f'did you mean "{meant}"?' if meant else f"there are: {', '.join(names) or 'none'}"
    raise UserError(f'--feature: "{name}" is not a feature of this job that reads ids from a column; {fix}')


def _related(specs: Sequence[ModelSpec], name: str) -> set[SparseSpec]:
    every = {each for spec in specs for each in spec.data.sparse if holds_ids(each)}
    related, wider = set[SparseSpec](), {each for _, each in _named(specs, name)}
    while wider != related:
        related = wider
        tables, columns = {each.table_name for each in related}, {each.column_name for each in related}
        wider = {each for each in every if each.table_name in tables or each.column_name in columns}
    return related


def _reading(data: DataSpec, column: str) -> DataSpec:
    own = tuple(each for each in data.sparse if holds_ids(each) and each.column_name == column)
    return data.replace(dense=(), sparse=own, keep=())
