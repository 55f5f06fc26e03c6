"""Guesses from a file's first rows what each column is: the label, numbers, ids, or of no use."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any

import numpy as np

from ps_trainer.data.features import leaks
from ps_trainer.data.features.columns import loosely, suggest
from ps_trainer.data.files import DataFile
from ps_trainer.data.starter import names
from ps_trainer.data.starter.joined import Joined
from ps_trainer.data.starter.names import is_named
from ps_trainer.data.starter.sample import Cells, Sample, read_sample
from ps_trainer.data.starter.values import NANS, Column, as_number, mostly, read_column
from ps_trainer.errors import UserError
from ps_trainer.storage import redact

TABULAR = ("csv", "jsonl", "parquet", "orc", "arrow")  # the formats whose columns may hold anything
_TOKEN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?!\d+$)[0-9a-f]{16,}", re.IGNORECASE)
_CODE = re.compile(r"[\w-]+")
_FORMATTED = re.compile(r"[-+]?[$€£¥]? ?\d+([,. ']\d{3})*([.,]\d+)? ?[%€]?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([\s,'\u2019]\d{3})+([.,]\d+)?")


@dataclass
class Guess:
    format: str
    rows: int
    keys: dict[str, str]  # further keys of `data`
    columns: list[str] | None = None  # for a file that carries no names
    label: str = ""
    labels: list[dict[str, Any]] = field(default_factory=list)  # in its place, if `join` has written the rows
    regression: bool = False
    dense: list[dict[str, Any]] = field(default_factory=list)
    sparse: list[dict[str, Any]] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    group: str | None = None
    missing_words: set[str] = field(default_factory=set)
    unused: dict[str, str] = field(default_factory=dict)  # each unused column, with the reason
    doubts: dict[str, str] = field(default_factory=dict)  # each feature to check by hand, with the reason


def guess(
    file: DataFile,
    label: str | None = None,
    folders: Mapping[str, str | None] = {},
    joined: Joined | None = None,
) -> Guess:
    """`folders` has the columns that the file's path gives."""
    if not joined:
        return _guess(read_sample(file, label), redact(file.path), label, folders)
    labels = [each.settings() for each in joined.labels]
    if label and label != labels[0]["name"]:
        raise UserError(
            "--label: `join` has named the labels of these rows; leave it out, and edit the config"
        )
    sample = read_sample(file, None)
    others = [each.name for each in joined.labels[1:]] + [each.name for each in joined.history]
    known = set(map(loosely, [joined.time, *others]))
    sample.columns = {name: cells for name, cells in sample.columns.items() if loosely(name) not in known}
    result = _guess(sample, redact(file.path), labels[0]["name"], folders)
    result.labels = labels
    result.unused[joined.time] = "a time, which never comes again"
    for history in joined.history:
        feature = {"name": history.name, "sequence": history.length}
        for own in result.sparse:
            if loosely(own["name"]) == loosely(history.value):
                feature = own | feature | {"table": own["name"]}
        result.sparse.append(feature)
    return result


def _guess(sample: Sample, place: str, label: str | None, folders: Mapping[str, str | None]) -> Guess:
    own = list(sample.columns)
    for name, value in folders.items():
        if loosely(name) not in map(loosely, own):
            sample.columns[name] = [[value] if value else []] * sample.rows
    has_text = sample.format in (*TABULAR, "slot")
    columns = {name: read_column(name, cells, has_text) for name, cells in sample.columns.items()}
    target = columns.pop(_find_label(columns, label, sample, place))
    # Training leaves out a row without a label, such as one of units, so it says nothing of the columns.
    if not (is_labelled := ~np.isnan(target.one_number_each())).all():
        sample.columns = {name: list(compress(cells, is_labelled)) for name, cells in sample.columns.items()}
        columns = {name: read_column(name, cells, has_text) for name, cells in sample.columns.items()}
        target = columns.pop(target.name)
    result = Guess(sample.format, sample.rows, sample.keys, label=target.name)
    result.regression = not target.holds_classes
    if label and loosely(label) != loosely(target.name):
        result.label = label
    if not sample.has_names:
        result.columns = [result.label if name == target.name else name for name in own]

    labels = target.one_number_each()
    labels = labels if result.regression else np.where(np.isnan(labels), np.nan, labels == 1)
    for column in columns.values():
        _place(column, sample, labels, result)
    _leave_out_leaks(columns, labels, result)
    if not result.dense and not result.sparse:
        reasons = "".join(f'; "{name}": {reason}' for name, reason in list(result.unused.items())[:5])
        raise UserError(f'{place}: has no column to learn from beside the label "{result.label}"{reasons}')
    for feature in (*result.dense, *result.sparse):
        reads_nan = feature.get("type") != "text"
        result.missing_words |= columns[feature["name"]].missing_words - (NANS if reads_nan else set())
    return result


def _find_label(columns: dict[str, Column], asked: str | None, sample: Sample, place: str) -> str:
    binary = [name for name, column in columns.items() if column.holds_classes]
    # In these formats the label comes first, or at least before any other slot of 0 and 1.
    first = binary[:1] if sample.format in ("feasign", "multislot") else []
    likely = ["label"] if sample.format in ("libsvm", "libffm") else first or binary
    alike = [name for name in columns if asked and loosely(name) == loosely(asked)]
    if asked and alike:
        likely = [asked if asked in alike else alike[0]]
    elif asked:
        takes_any_name = sample.format in ("libsvm", "libffm") or not sample.has_names
        if not takes_any_name or re.fullmatch(r"(column|slot)?\d+", asked):
            raise UserError(f'--label: {place} has no column "{asked}"; {suggest(asked, list(columns))}')
        likely = likely or list(columns)[:1]
    else:
        named = [name for usual in names.LABELS for name in binary if loosely(name) == usual]
        likely = named[:1] or [name for name in likely if name in binary]
    if len(likely) != 1:
        choices = ", ".join((binary or list(columns))[:20])
        raise UserError(
            f"{place}: cannot tell which column is the label; name it with --label, from: {choices}"
        )
    name = likely[0]
    if not mostly(~np.isnan(columns[name].one_number_each())):
        raise UserError(f'--label: column "{name}" of {place} must hold 0 and 1, false and true, or numbers')
    return name


def _place(column: Column, sample: Sample, labels: np.ndarray, result: Guess) -> None:
    name, is_tabular = column.name, sample.format in TABULAR
    feature = {"name": name} | column.keys
    if sample.format == "libffm":
        (result.dense if _is_one_weighted_id(column.cells) else result.sparse).append(feature)
    elif not column.values and sample.format != "feasign":
        result.unused[name] = "it has no plain values in these rows"
    elif is_tabular and _names_rows(column) and len(set(column.values)) == len(column.values):
        result.keep.append(name)
    elif is_named(name, names.REQUEST_ID) or (is_tabular and _names_rows(column)):
        result.unused[name] = "it names a request, which never comes again"
        if column.sizes == {1} and not column.keys and is_tabular:
            result.group = result.group or name
    elif reason := _why_unused(column):
        result.unused[name] = reason
    elif column.holds_times:
        result.sparse.append(feature | {"type": "time"})
    elif is_tabular and _holds_versions(column) and name not in sample.exact_up_to:
        result.sparse.append(feature | {"type": "text"})
    elif not is_named(name, names.AMOUNT) and (padding := column.padding):
        result.sparse.append(feature | {"padding": padding})
    elif len(column.sizes) == 1 and _are_amounts(column, labels, is_tabular):
        result.dense.append(feature | ({"size": max(column.sizes)} if column.sizes != {1} else {}))
    elif column.has_lost_digits(sample.exact_up_to.get(name)):
        result.unused[name] = (
            "its ids were saved as floats and have lost digits; save them as integers or text"
        )
    else:
        kind = column.id_type(name in sample.exact_up_to) if is_tabular or sample.format == "slot" else None
        result.sparse.append(feature | ({"type": kind} if kind else {}))
        if is_tabular and (doubt := _doubt_of_ids(column)):
            result.doubts[name] = doubt


def _holds_versions(column: Column) -> bool:
    """Whether it has values such as 1.10, which is not 1.1."""
    values = set(column.values)
    if is_named(column.name, names.VERSION):
        return any("." in value for value in values)
    has_both = any(re.fullmatch(r"\d+\.10", value) and value[:-1] in values for value in values)
    return has_both and not is_named(column.name, names.AMOUNT)


def _doubt_of_ids(column: Column) -> str | None:
    words = [value for value in column.values if as_number(value) is None]
    if words and not all(number.is_integer() for number in column.numbers):
        fix = (
            "if these are ids and their weights, write each pair as id:weight"
            if column.sizes != {1}
            else "if those stand for missing numbers, add them to `missing_words` and make it dense"
        )
        return f"it has both numbers and words such as {words[0][:20]!a}; {fix}"
    if words and len(column.numbers) >= 0.9 * len(column.values) and not is_named(column.name, names.ENTITY):
        return f"it has numbers and words like {words[0][:20]!a}; if they are amounts, make it dense"
    if mostly(bool(_FORMATTED.fullmatch(value)) for value in words) and not is_named(
        column.name, names.ENTITY
    ):
        return f"it has numbers such as {words[0][:20]!a}; for a dense feature, save them plainly"
    if len(set(column.values)) == len(column.values) >= 100:
        return "no value comes twice in these rows; if it names a row, move it to `keep`"
    return None


def _is_one_weighted_id(cells: Cells) -> bool:
    """Whether a libffm field holds a number: its id is always the same, and its weight is the value."""
    pairs = [value.partition(":") for cell in cells for value in cell]
    return len({id_ for id_, _, _ in pairs}) == 1 < len({as_number(weight) for _, _, weight in pairs})


def _names_rows(column: Column) -> bool:
    """Whether each value stands for one row, or for one run of rows, and never comes again."""
    name, distinct = column.name, len(set(column.values))
    if column.sizes != {1} or len(list(groupby(column.values))) > distinct:
        return is_named(name, names.ROW_ID) and loosely(name) != "id" and distinct > 0.1 * len(column.values)
    if is_named(name, names.ROW_ID) or is_named(name, names.REQUEST_ID):
        return True
    if distinct < 100 or (is_named(name, names.ENTITY) and not name.startswith("column")):
        return False
    if column.is_numeric:
        return bool((np.diff(column.numbers) == 1).all()) and not is_named(name, names.AMOUNT)
    are_unique_codes = distinct == len(column.values) and not column.holds_times
    return all(map((_CODE if are_unique_codes else _TOKEN).fullmatch, column.values))


def _why_unused(column: Column) -> str | None:
    name = column.name
    is_epoch = is_named(name, names.EPOCH) and column.is_numeric and mostly(map(_is_epoch, column.numbers))
    if is_named(name, names.TIME) or is_epoch or (column.holds_times and not _are_recurring_times(column)):
        return "a time, which never comes again"
    if is_named(name, names.OUTCOME) and column.holds_classes:
        return "it looks like another label; to predict it too, add it to `label`"
    if is_named(name, names.AFTERWARDS):
        return "by its name, it is known only after the label"
    texts = [column.keys.get("separator", "").join(cell) for cell in column.cells if cell]
    is_text = not column.is_numeric or column.keys.get("separator") in (",", " ")
    if is_text and is_named(name, names.AMOUNT) and mostly(map(bool, map(_FORMATTED.fullmatch, texts))):
        return "its numbers have units or thousands separators; save them plainly"
    if (
        is_text
        and ("separator" in column.keys or not is_named(name, names.ENTITY))
        and _are_in_thousands(texts)
    ):
        return "its numbers have thousands separators; save them plainly"
    return None


def _are_in_thousands(texts: list[str]) -> bool:
    """Whether they are numbers like `1 500`, and not lists of ids, which need not have three digits."""
    others = [text for text in texts if as_number(text) is None]
    is_uneven = any(not re.fullmatch(r"\d{3}([ ,]\d{3})+", text) for text in others)
    return is_uneven and all(map(_GROUPED.fullmatch, others))


def _is_epoch(number: float) -> bool:
    """Whether it is a time from 2001 to 2039, in seconds, milliseconds, microseconds or nanoseconds."""
    return any(1e9 <= number / unit < 2.2e9 for unit in (1, 1e3, 1e6, 1e9))


def _are_recurring_times(column: Column) -> bool:
    """Whether the times recur throughout the log, as release dates do and the rows' own times do not."""
    distinct = set(column.values)
    is_of_row = loosely(column.name) in ("day", "dt", "ds", "hour") or column.values == sorted(column.values)
    is_iso = all(re.match(r"\d{4}-", value) for value in distinct)
    return is_iso and not is_of_row and 1 < len(distinct) <= len(column.values) / 10


def _are_amounts(column: Column, labels: np.ndarray, is_tabular: bool) -> bool:
    """Whole numbers count as ids unless something says otherwise, as that mistake does less harm."""
    if not column.is_numeric or "weight_separator" in column.keys:
        return False
    if not all(number.is_integer() for number in column.numbers):
        return True
    if is_named(column.name, names.ENTITY) and is_tabular:
        return False
    if is_named(column.name, names.AMOUNT) or (not is_tabular and any("." in each for each in column.values)):
        return True
    # If the label rises or falls with the number, beyond chance, then its size means something.
    numbers = column.one_number_each()
    known = ~np.isnan(numbers + labels)
    if not is_tabular or len(set(numbers[known])) < 50 or not np.ptp(labels[known]):
        return False
    correlation = np.corrcoef(leaks.ranks(numbers[known]), labels[known])[0, 1]
    return bool(abs(correlation) > max(4 / np.sqrt(known.sum()), 0.15))


def _leave_out_leaks(columns: dict[str, Column], labels: np.ndarray, result: Guess) -> None:
    """Drops features that leak the label. Ids of users or items may do so fairly, and only get a comment."""
    for features in result.dense, result.sparse:
        for feature in list(features):
            column = columns[feature["name"]]
            is_number = features is result.dense and "size" not in feature
            _, ids = np.unique([" ".join(cell)[:100] for cell in column.cells], return_inverse=True)
            values = np.nan_to_num(column.one_number_each(), nan=-np.inf) if is_number else ids
            if not (cause := leaks.why_it_leaks(values, labels, as_numbers=is_number)):
                continue
            is_entity = not is_number and (ids.max() >= 8 or is_named(column.name, names.ENTITY))
            may_be_fair = is_entity and cause == leaks.PREDICTS_LABEL
            reason = f"{cause}, so it is probably known too late"
            if may_be_fair or len(result.dense) + len(result.sparse) == 1:
                result.doubts[column.name] = reason
            else:
                features.remove(feature)
                result.unused[column.name] = reason
