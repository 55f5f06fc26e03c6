"""Settings of the data: where it lands, how it is read, and which features it holds."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ps_trainer.config.embedding import TableSettings
from ps_trainer.config.labels import Label, LossTerm
from ps_trainer.config.section import Section
from ps_trainer.spec import Dataset

_RANGE = re.compile(r"(?P<prefix>.*?)(?P<first>\d+)\.\.(?P=prefix)?(?P<last>\d+)")
_LONGEST_RANGE, _MOST_NAMES, _WIDEST_ROW = 10_000, 20_000, 100_000
_T = TypeVar("_T")


def _check_encoding(encoding: str | None) -> str | None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f'"{encoding}" is not a text encoding; try cp1252 or gb18030') from None
    return encoding


Encoding = Annotated[str | None, AfterValidator(_check_encoding)]
Delimiter = Annotated[str | None, Field(pattern=r"^[\x01-\t -!#-~]$")]


class Feature(Section):
    name: str = Field(min_length=1)
    """What the model calls it. A range such as `C1..C26` stands for one feature each."""
    column: str | None = None
    """The column that it is read from. By default the one of its own name."""
    separator: str | None = Field(None, min_length=1)
    """What stands between several values in one cell."""
    brackets: bool = False
    """A cell such as `(3, 7)` or `{a, b}` is a list of values. Ids in square brackets need no mention."""

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        if separator and len(separator.encode()) > 7:
            raise ValueError("a separator has at most 7 bytes")
        return separator


class DenseFeature(Feature):
    size: int = Field(1, gt=0, le=_WIDEST_ROW)
    """Numbers per row."""
    missing: float = Field(0.0, ge=-3e38, le=3e38)
    """The value of an empty cell."""
    log: bool = False
    """Replaces x by `sign(x) * log(1 + |x|)`."""


class SparseFeature(Feature):
    type: Literal["text", "number", "boolean", "time"] | None = None
    """What the values are. By default each cell shows it. `text` keeps `1.10` apart from `1.1`."""
    weight_separator: str | None = Field(None, pattern=r"^[!-~]$")
    """The character between an id and its weight, as the colon in `sports:0.5`."""
    missing: str | None = Field(None, min_length=1)
    """The id of an empty cell. By default it has none, and its embedding is zeros."""
    buckets: tuple[float, ...] = ()
    """Rising boundaries. The column holds a number, and the id is how many of these it reaches."""
    cross: tuple[str, ...] = ()
    """Two or more sparse features or columns. Each combination of their ids becomes one id."""
    table: str | None = None
    """Features that name the same table share their ids. By default the feature's own name."""
    pooling: Literal["sum", "mean"] = "sum"
    """How the embeddings of several ids become one."""
    sequence: int | None = Field(None, gt=0, le=16_384)
    """Instead of pooling, the model gets the last so many ids one by one, with a mask."""
    padding: str | None = Field(None, min_length=1)
    """An id that stands for nothing, such as the 0 that fills lists up to one length. It is left out."""
    init_from: str | None = Field(None, min_length=1)
    """Initial vectors for a new table: a Parquet file or folder, with the columns `id` and `embedding`."""
    embedding: dict[str, Any] = Field(default_factory=dict)
    """This feature's own values for keys of `embedding`. They may also stand beside `name`."""

    @property
    def table_name(self) -> str:
        return self.table or self.name

    @model_validator(mode="before")
    @classmethod
    def _gather_embedding(cls, value: Any) -> Any:
        if not isinstance(value, Mapping) or not isinstance(value.get("embedding", {}), Mapping):
            return value
        beside = {key: item for key, item in value.items() if key in TableSettings.model_fields}
        own = {key: item for key, item in value.items() if key not in beside}
        return own | {"embedding": {**value.get("embedding", {}), **beside}}

    @model_validator(mode="after")
    def _check_transforms(self) -> Self:
        if any(low >= high for low, high in pairwise(self.buckets)):
            raise ValueError(f'the buckets of "{self.name}" must rise from each to the next')
        if self.padding and self.buckets:
            raise ValueError(f'"{self.name}" has buckets, so its column holds no ids; remove its padding')
        if len(self.cross) == 1:
            raise ValueError(f'the cross "{self.name}" needs two or more names')
        reading = "column", "separator", "brackets", "type", "weight_separator", "buckets", "missing"
        for key in (*reading, "padding") if self.cross else ():
            if getattr(self, key):
                raise ValueError(f'"{self.name}" is a cross: set {key} on what it crosses')
        return self


class DataSettings(Section):
    path: tuple[str, ...] = Field(min_length=1)
    """The strftime template of a partition's folder, or a list of them."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """What fsspec needs to open `path`, such as credentials."""
    partition_minutes: PositiveInt = 60
    """Data per partition. It divides `passes.minutes`."""
    ready_marker: str | None = "_SUCCESS"
    """The file that marks a partition as ready.

    With null, a partition is ready once its time is over and its files have stopped changing.
    """
    on_missing: Literal["wait", "skip", "fail"] = "wait"
    """What to do about a partition that is overdue."""
    overdue_minutes: NonNegativeFloat = 60
    """A partition that is not ready so long after its end is overdue."""
    late_hours: NonNegativeFloat = 72
    """For so long after a partition's end, a file that lands in it is still trained, by a later pass."""
    format: Literal["auto", "csv", "parquet", "jsonl", "slot", "feasign", "multislot", "libsvm", "libffm"] = (
        "auto"
    )
    """By default each file's content shows it. `csv` covers other delimiters too."""
    delimiter: Delimiter = None
    """The character between the cells of a CSV row. By default the file's first line shows it."""
    escape: Literal["backslash"] | None = None
    """`backslash` reads a quote in a quoted cell as Spark writes it, with a backslash before it."""
    encoding: Encoding = None
    """The encoding of text files, such as `cp1252`. UTF-8 and UTF-16 need no mention."""
    reader: str | None = None
    """`file.py:function` or `package.module:function`, from a file's path to Arrow batches."""
    command: tuple[str, ...] | None = Field(None, min_length=1)
    """A program and its arguments. Each file is piped through it, and what it prints is read."""
    columns: tuple[str, ...] | None = None
    """Names in order, for files that carry none."""
    label: tuple[Label, ...] = ()
    """The column to predict, or a list of them. The first counts as the click. Retrieval needs none."""
    weight: str | None = None
    """A column of sample weights."""
    dense: tuple[DenseFeature, ...] = ()
    """Features that are numbers: names, ranges of names, or mappings."""
    sparse: tuple[SparseFeature, ...] = ()
    """Features that are ids: names, ranges of names, or mappings."""
    keep: tuple[str, ...] = ()
    """Columns copied into predictions, such as a row id."""
    group: str | None = Field(None, min_length=1)
    """A column such as the request or the user. Metrics gain AUC, NDCG and MRR within its values."""
    slices: tuple[str, ...] = ()
    """Columns whose values each get metrics of their own, such as the country."""
    missing_words: tuple[str, ...] = ()
    """Texts and numbers that count as an empty cell, such as `NULL` or `-1`."""
    max_bad_rows: float = Field(0.01, ge=0, le=1)
    """A pass fails if more than this share of its rows, and more than 10, are bad.

    It also fails if the bad rows take a large share of one class.
    """
    shuffle: bool = True
    """Trains a pass's rows in a random order, by `seed`. With false, they keep the order of the files."""
    negative_rate: float = Field(1.0, gt=0, le=1)
    """The share of negative rows to train on. Those kept are weighted to make up for the rest."""
    split_mb: PositiveFloat = 8
    """Files are cut into splits of about this size, which workers take one at a time."""

    def to_dataset(self, loss: tuple[LossTerm, ...] = (LossTerm(),)) -> Dataset:
        """`loss` is that of the labels that have none of their own."""
        labels = [vars(each) | {"losses": [term.name for term in each.loss or loss]} for each in self.label]
        implied = {"name": "label", "implied": True, "losses": [term.name for term in loss]}
        rules = dict.fromkeys(("missing_by_value", "keeps_gaps", "ids_by_value"), True)
        derived = {"labels": labels or [implied]} | rules
        return msgspec.convert(vars(self) | derived, Dataset, from_attributes=True)

    @field_validator("columns", "keep", "slices")
    @classmethod
    def _expand_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return names and _not_too_many(name for written in names for name in _expand(written))

    @field_validator("label", "dense", "sparse")
    @classmethod
    def _expand_ranges(cls, features: tuple[Feature | Label, ...]) -> tuple[Feature | Label, ...]:
        named = _not_too_many((each, name) for each in features for name in _expand(each.name))
        return tuple(each.model_copy(update={"name": name}) for each, name in named)

    @field_validator("command", mode="before")
    @classmethod
    def _refuse_shell_line(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("give a list of arguments, such as [python, parse.py]; nothing reaches a shell")
        return value

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.dense and not self.sparse:
            raise ValueError("name at least one feature in data.dense or data.sparse")
        data = self.to_dataset()
        if data.row_width > _WIDEST_ROW:
            raise ValueError(f"the sizes and sequences of all features add up to over {_WIDEST_ROW:,}")
        if self.reader and self.command:
            raise ValueError("set data.reader or data.command, not both")
        for key in ("columns", "label", "keep", "slices", "dense", "sparse"):
            names = Counter(getattr(item, "name", item) for item in getattr(self, key) or ())
            if twice := [name for name, count in names.items() if count > 1]:
                raise ValueError(f'data.{key} names "{twice[0]}" twice')
        for table, count in Counter(each.table_name for each in self.sparse if each.init_from).items():
            if count > 1:
                raise ValueError(f'the table "{table}" has init_from twice; set it on one of its features')
        for at, label in enumerate(self.label):
            if label.given is not None and label.given not in data.label_names[:at]:
                raise ValueError(
                    f'the label "{label.name}" is given "{label.given}", which is no label before it; '
                    "list that one earlier in data.label"
                )
        crosses = {feature.name for feature in self.sparse if feature.cross}
        for feature in (*data.dense, *data.sparse):
            sources = getattr(feature, "cross", ())
            if nested := crosses.intersection(sources):
                raise ValueError(f'"{feature.name}" crosses the cross "{min(nested)}"; list all its parts')
            if leaked := {each.name for each in self.label}.intersection(sources or [feature.column_name]):
                raise ValueError(f'"{min(leaked)}" is a label, so it cannot be a feature too')
            column = feature.column_name
            is_list = feature.separator or feature.brackets or getattr(feature, "size", 1) > 1
            if column in data.breakdown and is_list:
                key = "group" if column == self.group else "slices"
                raise ValueError(
                    f'data.{key}: "{column}" holds several values in a row; name a column with one'
                )
        return self


def _not_too_many(items: Iterable[_T]) -> tuple[_T, ...]:
    first = tuple(islice(items, _MOST_NAMES + 1))
    if len(first) > _MOST_NAMES:
        raise ValueError(f"holds more than the limit of {_MOST_NAMES:,} names")
    return first


def _expand(name: str) -> list[str]:
    """Expands a range: `C1..C3` is C1, C2 and C3, and `08..10` is 08, 09 and 10. Other names stay."""
    match = _RANGE.fullmatch(name)
    if not match:
        return [name]
    first, last = int(match["first"]), int(match["last"])
    if not 0 <= last - first < _LONGEST_RANGE:
        raise ValueError(f'the range "{name}" must rise, and hold at most {_LONGEST_RANGE:,} names')
    return [f"{match['prefix']}{number:0{len(match['first'])}}" for number in range(first, last + 1)]
