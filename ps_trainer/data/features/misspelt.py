"""Tells a misspelt key from an optional one, where each row names its own columns."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.errors import UserError

_MOST_KEYS, _LONGEST_KEY = 200, 200  # more unknown keys, or longer ones, are not looked at


def unknown_keys(keys: set[Any], columns: Columns) -> list[str]:
    """The keys that the config does not name."""
    data = columns.data
    others = keys.difference(columns.names, data.label_names, data.keep, data.breakdown, [data.weight])
    return sorted(key for key in others if isinstance(key, str) and len(key) <= _LONGEST_KEY)[:_MOST_KEYS]


@lru_cache(maxsize=4096)
def resembled(key: str, names: tuple[str, ...], likeness: float) -> tuple[str, ...]:
    """The names that a key may be a misspelling of. `C27` is none of `C2`, nor `time` of `item`."""
    key = loosely(key)
    stem = re.sub(r"\d", "", key)
    by_spelling = {
        own: name
        for name, own in zip(names, map(loosely, names), strict=True)
        if own == key or (own[:1] == key[:1] and re.sub(r"\d", "", own) != stem)
    }
    return tuple(by_spelling[each] for each in get_close_matches(key, by_spelling, cutoff=likeness))


def is_slip(key: str, name: str) -> bool:
    """Of a key that resembles the name: whether it is about as long, and so is no longer word."""
    return abs(len(loosely(key)) - len(loosely(name))) <= 1


def respelt(rows: Sequence[Mapping[str, Any]], columns: Columns, source: str) -> Sequence[Any]:
    """Mends a key that some rows write in another case, and refuses one that they misspell.

    A key that stands beside the right one in any row is a column of its own.
    """
    keys = set().union(*rows)
    if sum(map(len, rows)) == len(keys) * len(rows):
        return rows
    renamed, names = {}, tuple(columns.names)
    for key in unknown_keys(keys, columns):
        for name in resembled(key, names, 0.6):
            right = next((each for each in (name, *keys) if each in keys and _is_same(each, name)), key)
            if right == key or any(key in row and right in row for row in rows):
                continue
            if not _is_same(key, name):
                number = next(number for number, row in enumerate(rows, 1) if key in row)
                raise UserError(
                    f'row {number}{source}: has "{key}" where other rows have "{right}"; '
                    f'correct it, or give the row "{right}": null if that is another column'
                )
            renamed[key] = right
            break
    return [{renamed.get(key, key): row[key] for key in row} for row in rows] if renamed else rows


def lacking_columns(keys: set[Any], columns: Columns, place: str) -> frozenset[str]:
    """The added columns that are not among the keys. Refuses a key that is a slip of one or two letters.

    A longer name such as `country_code` passes, since a caller may have been sending it all along.
    """
    if not (
        lacking := tuple(name for name in columns.data.added if name in columns.index and name not in keys)
    ):
        return frozenset()
    near = [
        (key, name)
        for key in unknown_keys(keys, columns)
        for name in resembled(key, lacking, 0.75)
        if is_slip(key, name)
    ]
    given = {name for key, name in near if _is_same(key, name)}
    for key, name in near:
        if name not in given and not any(_is_same(key, each) for each in columns.names):
            raise UserError(
                f'{place}: there is no column "{name}"; did you mean "{key}"? '
                f'If that is another column, give "{name}" too, even as null'
            )
    return frozenset(lacking) - given


def _is_same(key: Any, name: str) -> bool:
    return loosely(str(key)) == loosely(name)
