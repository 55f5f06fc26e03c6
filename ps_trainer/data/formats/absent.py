"""Refuses JSON Lines files that would be scored without one of the model's features."""

import logging
from collections.abc import Iterable

from ps_trainer.data import formats
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import DataFile
from ps_trainer.data.formats.json_keys import search_keys, unnamed_columns
from ps_trainer.data.sources.source import open_source
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset

_ENOUGH_ROWS = 1000  # among fewer, a rare feature may well be absent
log = logging.getLogger("ps_trainer")


def refuse_absent(files: Iterable[DataFile], columns: Columns, data: Dataset) -> None:
    """Refuses the files if they have many rows, and none names a feature."""
    absent, rows, place = set(columns.names), 0, ""
    for file in files if not data.reader else ():
        with open_source(file, data) as source:
            if source.is_blank:
                continue
            if formats.detect(source, columns.index, data.format) != "jsonl":
                return
            absent.intersection_update(
                unnamed_columns(columns.for_file(file.path), formats.TEXT_FORMATS["jsonl"].names(source))
            )
            rest, count = search_keys(source, absent) if absent else ([], 0)
        absent, rows, place = set(rest), rows + count, place or source.name
        if not absent:
            return
    if rows >= _ENOUGH_ROWS:
        raise UserError(
            f'{place}: none of {rows:,} rows has "{min(absent)}"; add that column, '
            f'or write "{min(absent)}": null in a row to score without it'
        )
    if rows:
        log.warning('%s: no row has "%s", so it counts as empty', place, '", "'.join(sorted(absent)[:10]))
