"""What a stored model means: its features, labels, tables and net. Serving needs nothing else.

Every manifest stores a `ModelSpec`, so the field names here are part of the format. The config only fills
one in, and its keys may change freely. A default here means "nothing is done", and never changes.
docs/config.md describes the fields under the config keys of the same names.
"""

from functools import cached_property
from typing import Any, Literal, Self

from msgspec import Struct, structs

Pair = tuple[str, str]  # the names of two sparse features
PAIR_TABLE = ""  # the name of the table that counts all pairs; no feature's table can have it


class FeatureSpec(Struct, frozen=True):
    name: str
    column: str | None = None
    separator: str | None = None
    brackets: bool = False

    @property
    def column_name(self) -> str:
        return self.column or self.name


class DenseSpec(FeatureSpec, frozen=True):
    size: int = 1
    missing: float = 0.0
    log: bool = False


class SparseSpec(FeatureSpec, frozen=True):
    type: Literal["text", "number", "boolean", "time"] | None = None
    weight_separator: str | None = None
    missing: str | None = None
    buckets: tuple[float, ...] = ()
    cross: tuple[str, ...] = ()
    table: str | None = None
    pooling: Literal["sum", "mean"] = "sum"
    sequence: int | None = None
    padding: str | None = None

    @property
    def table_name(self) -> str:
        return self.table or self.name

    @property
    def is_list(self) -> bool:
        """Whether the config says that a cell may hold several ids."""
        return bool(self.sequence or self.separator or self.brackets)


class LabelSpec(Struct, frozen=True):
    name: str
    optional: bool = False
    given: str | None = None
    weight: float = 1.0
    losses: tuple[str, ...] = ("logloss",)  # the names of the terms of its loss
    implied: bool = False  # it has no column, and is 1 in every row

    @property
    def is_regression(self) -> bool:
        """Whether the label is any number, and not one of two classes."""
        return self.losses[0] == "squared"

    @property
    def is_graded(self) -> bool:
        """Whether the label may be any grade from 0 up, since its losses only compare rows."""
        return {"pairwise", "softmax"}.issuperset(self.losses)

    @property
    def is_late(self) -> bool:
        """Whether a row is logged as a negative at once, and again if this label turns out to be 1."""
        return "fake_negative" in self.losses


class DataSpec(Struct, frozen=True, dict=True):
    """How the rows of a file or a request become labels and features."""

    labels: tuple[LabelSpec, ...] = ()
    dense: tuple[DenseSpec, ...] = ()
    sparse: tuple[SparseSpec, ...] = ()
    weight: str | None = None
    keep: tuple[str, ...] = ()
    group: str | None = None
    slices: tuple[str, ...] = ()
    missing_words: tuple[str, ...] = ()
    format: str = "auto"
    delimiter: str | None = None
    escape: str | None = None
    encoding: str | None = None
    reader: str | None = None
    command: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    max_bad_rows: float = 0.01
    # The config has no keys for these rules, and turns them on.
    missing_by_value: bool = False  # a number in `missing_words` matches however it is spelt or stored
    keeps_gaps: bool = False  # a missing item of a sequence keeps its place
    ids_by_value: bool = False  # a value has one id however it is spelt; a trained model keeps what it has
    added: tuple[
        str, ...
    ] = ()  # the columns that came after the model was first trained, and may be left out

    @cached_property
    def label_names(self) -> tuple[str, ...]:
        return tuple(label.name for label in self.labels)

    @cached_property
    def regressions(self) -> tuple[bool, ...]:
        return tuple(label.is_regression for label in self.labels)

    @property
    def breakdown(self) -> tuple[str, ...]:
        """The columns that metrics are broken down by."""
        return (self.group, *self.slices) if self.group else self.slices

    @property
    def row_width(self) -> int:
        """The places that a row takes in a batch even if all its cells are empty."""
        return sum(each.size for each in self.dense) + sum(each.sequence or 1 for each in self.sparse)

    @property
    def feature_columns(self) -> set[str]:
        """The columns that scoring needs."""
        return {each.column_name for each in self.dense}.union(*map(self.columns_of, self.sparse))

    def columns_of(self, feature: SparseSpec) -> set[str]:
        """A feature's column, or those of what it crosses."""
        by_name = {each.name: each.column_name for each in self.sparse} if feature.cross else {}
        return {by_name.get(name, name) for name in feature.cross} or {feature.column_name}

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


class Dataset(DataSpec, frozen=True):
    """A `DataSpec`, and where its files lie and how they are sampled. These further fields are not stored."""

    path: tuple[str, ...] = ()
    storage_options: dict[str, Any] = {}
    ready_marker: str | None = "_SUCCESS"
    shuffle: bool = False
    negative_rate: float = 1.0
    split_mb: float = 8.0

    @classmethod
    def of(cls, data: DataSpec) -> Self:
        """For files that a user names, outside a job."""
        return cls(**structs.asdict(data))


class TableSpec(Struct, frozen=True):
    dim: int  # 0 for the table of pairs
    dtype: Literal["float32", "float16"]
    optimizer: str  # the name of the one whose state a checkpoint holds
    click_weight: float
    pretrained: bool  # whether a feature names an `init_from` for it
    frozen: bool = False  # whether it is pretrained, and no phase trains it


class ModelSpec(Struct, frozen=True, dict=True):
    data: DataSpec
    tables: dict[str, TableSpec]  # by name, in the order in which features first use them
    stats: tuple[float | Literal["inf"], ...]  # the half-lives; JSON has no number for infinity
    name: str  # a built-in model, `file.py:Class` or `package.module:Class`
    args: dict[str, Any]
    phases: tuple[str, ...]
    seed: int  # a model may draw constants when it is built
    # These three make figures about the model mean the same outside the job as within it.
    timezone: str  # of the names of its passes
    threshold: float  # of precision and recall
    batch_size: int  # a retrieval model's recall is among so many items
    ages: bool = False  # whether the stats tell the model how long ago an id was first and last seen
    pairs: tuple[Pair, ...] = ()  # whose combinations of ids have stats too
    dump_minutes: int = 60  # the most data between two dumps, by which a served model's age is judged

    @cached_property
    def half_lives(self) -> tuple[float, ...]:
        """In passes, shortest first. A model without stats has none."""
        return tuple(map(float, self.stats))

    @property
    def counts_items(self) -> bool:
        """Whether keys count how often they are a retrieval model's item, apart from their shows.

        A user's model may name its towers in its code. The two counts differ only if a table is shared.
        """
        is_shared = len(self.tables.keys() - {PAIR_TABLE}) < len(self.data.sparse)
        return "towers" in self.args or (":" in self.name and is_shared)

    @cached_property
    def stats_inputs(self) -> list[str]:
        """What a model gets of a key's stats, in order."""
        if not self.half_lives:
            return []
        by_half_life = [f"{kind} {each}" for kind in ("shows", "rate") for each in self.half_lives]
        return [*by_half_life, f"residual {self.half_lives[0]}", *["novelty", "absence"] * self.ages]

    @cached_property
    def stats_keys(self) -> list[tuple[str, ...]]:
        """Whose `stats_inputs` stand side by side in a model's input: each feature's, and then its pairs'.

        An empty tuple stands for zeros, which make all features' columns equally many.
        """
        own: dict[str, list[tuple[str, ...]]] = {each.name: [(each.name,)] for each in self.data.sparse}
        for pair in self.pairs:
            own[pair[0]].append(pair)
        most = max(map(len, own.values()), default=0)
        return [each for keys in own.values() for each in keys + [()] * (most - len(keys))]
