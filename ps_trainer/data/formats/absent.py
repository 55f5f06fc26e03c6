"""Refuses JSON Lines files that would be scored without one of the model's features."""

import logging
from collections.abc import Iterable

from ps_trainer.data import formats
from ps_trainer.data.features.columns import Columns, MissingColumnError
from ps_trainer.data.files import DataFile
from ps_trainer.data.formats.json_keys import ENOUGH_ROWS, search_keys, unnamed_columns
from ps_trainer.data.sources.source import open_source
from ps_trainer.spec import Dataset

log = logging.getLogger("ps_trainer")


def refuse_absent(files: Iterable[DataFile], columns: Columns, data: Dataset) -> None:
    """Refuses the files if none of many rows names a feature, or none of any number names an added one."""
    absent, rows, place = set(columns.names), 0, ""
    for file in files if not data.reader else ():
        with open_source(file, data) as source:
            if source.is_blank:
                continue
            if formats.detect(source, columns.index, data.format) != "jsonl":
                return
            keys = formats.TEXT_FORMATS["jsonl"].names(source)
            absent.intersection_update(unnamed_columns(columns.for_file(file.path), keys))
            rest, count = search_keys(source, absent) if absent else ([], 0)
        absent, rows, place = set(rest), rows + count, place or source.name
        if not absent:
            return
    added = absent.intersection(data.added)
    if rows >= (1 if added else ENOUGH_ROWS):
        name = min(added or absent)
        fix = f'add that column, or write "{name}": null in a row to score without it'
        raise MissingColumnError(f'{place}: none of {rows:,} rows has "{name}"; {fix}', name, keys)
    if rows:
        log.warning('%s: no row has "%s", so it counts as empty', place, '", "'.join(sorted(absent)[:10]))
