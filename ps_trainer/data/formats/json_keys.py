"""Finds the columns that a JSON Lines file never names. Read without them, it would give wrong results."""

import json
from collections.abc import Collection, Iterable

from ps_trainer.data.features.columns import Columns, loosely
from ps_trainer.data.features.misspelt import is_slip, resembled, unknown_keys
from ps_trainer.data.sources.source import Source, open_source
from ps_trainer.errors import UserError

ENOUGH_ROWS = 1000  # among fewer, a rare feature may well be absent
_OVERLAP = 4096  # of the pieces that are searched, so that no key is cut in two


def refuse_misspelt(source: Source, columns: Columns, keys: Collection[str]) -> None:
    """Refuses a file that never names a column, if one of the `keys` of its first rows is much like it.

    A small file may well lack a rare feature, so there only a slip of a letter counts: a quiet minute without
    `user_age` must not stop a job whose rows also have `user_agent`.
    """
    lacking, own = unnamed_columns(columns, keys), set(map(loosely, columns.names))
    others = [key for key in unknown_keys(set(keys), columns) if lacking and loosely(key) not in own]
    if suspects := {name: key for key in others for name in resembled(key, lacking, 0.75)}:
        unnamed, lines = search_keys(source, suspects)
        for name in (name for name in unnamed if lines >= ENOUGH_ROWS or is_slip(suspects[name], name)):
            raise UserError(
                f'{source.name}: no row has "{name}"; did you mean "{suspects[name]}"? '
                f'If that is another column, write "{name}": null in a row'
            )


def unnamed_columns(columns: Columns, keys: Collection[str]) -> tuple[str, ...]:
    present = set(map(loosely, [*keys, *columns.folders]))
    return tuple(name for name in columns.names if loosely(name) not in present)


def search_keys(source: Source, names: Iterable[str]) -> tuple[list[str], int]:
    """Returns the names that the file never has in quotes and, if there are any, its count of lines."""
    wanted = {
        name: {json.dumps(name, ensure_ascii=each).encode() for each in (True, False)} for name in names
    }
    text, lines = b"", 0
    with open_source(source.file, source.data) as again:
        if again.stream.seekable():
            again.stream.seek(0)
        while wanted and (piece := again.stream.read(4 << 20)):
            text, lines = text[-_OVERLAP:] + piece, lines + piece.count(b"\n")
            wanted = {name: own for name, own in wanted.items() if not any(each in text for each in own)}
    return sorted(wanted), lines + (not text.endswith(b"\n"))
