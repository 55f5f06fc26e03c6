"""Settings of the data: where it lands, how it is read, and which features it holds."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ps_trainer.config.section import Section


class DenseFeature(Section):
    name: str
    """The column."""
    size: PositiveInt = 1
    """Numbers per row."""


class SparseFeature(Section):
    name: str
    """The column."""
    separator: str | None = None
    """What stands between several ids in one cell."""
    table: str | None = None
    """Features that name the same table share their ids. By default the feature's own name."""
    pooling: Literal["sum", "mean"] = "sum"
    """How the embeddings of several ids become one."""
    sequence: PositiveInt | None = None
    """Instead of pooling, the model gets the last so many ids one by one, with a mask."""
    embedding: dict[str, Any] = Field(default_factory=dict)
    """This feature's own values for keys of `embedding`. They may also stand beside `name`."""

    @property
    def table_name(self) -> str:
        return self.table or self.name


class DataSettings(Section):
    path: tuple[str, ...] = Field(min_length=1)
    """The strftime template of a partition's folder, or a list of them."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """What fsspec needs to open `path`, such as credentials."""
    partition_minutes: PositiveInt = 60
    """Data per partition. It divides `passes.minutes`."""
    ready_marker: str | None = "_SUCCESS"
    """The file that says a partition is whole. With null, it is once it exists and its interval is over."""
    on_missing: Literal["wait", "skip", "fail"] = "wait"
    """What to do about a partition that is overdue."""
    overdue_minutes: NonNegativeFloat = 60
    """A partition that is not ready so long after its end is overdue."""
    format: Literal["auto", "csv", "parquet", "jsonl", "slot", "feasign", "multislot", "libsvm", "libffm"] = (
        "auto"
    )
    """The format of the files. `csv` covers other delimiters too."""
    columns: tuple[str, ...] | None = None
    """Names in order, for files that carry none."""
    label: tuple[str, ...] = Field(min_length=1)
    """The column to predict, or a list of them. The first counts as the click."""
    weight: str | None = None
    """A column of sample weights."""
    dense: tuple[DenseFeature, ...] = ()
    sparse: tuple[SparseFeature, ...] = ()
    keep: tuple[str, ...] = ()
    """Columns copied into predictions, such as a row id."""
    max_bad_rows: float = Field(0.01, ge=0, le=1)
    """A pass fails when more than this share of its rows, and more than 10, cannot be read."""
    shuffle: bool = False
    """Shuffles a pass's splits, and the rows within each, by `seed`."""
    negative_rate: float = Field(1.0, gt=0, le=1)
    """The share of negative rows to train on. Each that is kept weighs as much as those it stands for."""
    split_mb: PositiveFloat = 8
    """Files are cut into splits of about this size, which workers take one at a time."""
