"""The settings of `join`, which are loaded as a job's are."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, model_validator

from ps_trainer.config.data import Delimiter, Encoding
from ps_trainer.config.days import MinuteRange, parse_days
from ps_trainer.config.durations import parse_duration
from ps_trainer.config.loading import absolute, load_as
from ps_trainer.config.passes import Days, Minutes, TimeZone
from ps_trainer.config.section import Section
from ps_trainer.data.features.columns import loosely
from ps_trainer.spec import Dataset

IMPRESSIONS = "impressions"
_LONGEST_DAYS = 3650


def _is_a_window(text: str) -> str:
    if parse_duration(text) > _LONGEST_DAYS * 86400:
        raise ValueError(f'"{text}" is longer than the limit of {_LONGEST_DAYS}d')
    return text


Window = Annotated[str, AfterValidator(_is_a_window)]
Name = Annotated[str, Field(min_length=1)]


def window_micros(window: str) -> int:
    return round(parse_duration(window) * 1e6)


class FileSettings(Section):
    time_format: str | None = None
    """A `strptime` pattern for `time`. Epoch times and unambiguous dates need none."""
    columns: tuple[Name, ...] | None = None
    """Names in order, for files that carry none. For JSON Lines, keys that the first files may lack."""


class LogSettings(FileSettings):
    path: Name
    """The strftime template of a partition's folder."""
    time: Name = "time"
    """The column that says when it happened."""
    partition_minutes: Minutes | None = None
    """Data per partition of this log. By default as `partition` cut it, or as `path` and `minutes` imply."""


class EventLabel(LogSettings):
    name: Name
    """The column to write: 1 if an event labels the row, else 0."""
    keys: tuple[Name, ...] = Field(min_length=1)
    """The columns in which an event equals its impression."""
    window: Window
    """How long after its impression an event may come, such as `10m` or `7d`."""
    given: Name | None = None
    """An earlier label. This one can be 1 only for an impression in which that one is 1."""
    late: Literal["wait", "repeat"] = "wait"
    """`wait` holds a row back until the window has closed. `repeat` writes it again when the event comes."""


class HistorySettings(Section):
    name: Name
    """The column to write: a list, with the newest value last."""
    of: Name
    """The label whose events it lists."""
    by: Name
    """The column of the impressions that says whose history it is, such as the user."""
    value: Name
    """The column to list, such as the item."""
    length: int = Field(20, gt=0, le=16_384)
    """The most values in a list."""
    window: Window | None = None
    """Events older than this are forgotten. By default none is."""


class SideTable(FileSettings):
    path: Name
    """A file, or a folder of them. Its other columns are added to the rows."""
    keys: tuple[Name, ...] = Field(min_length=1)
    """The columns in which its rows equal the impressions."""
    time: Name | None = None
    """The column that says from when a row holds. Without one, it holds for all time."""


class ReadingSettings(Section):
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """What fsspec needs to open the paths and `out`, such as credentials."""
    ready_marker: str | None = "_SUCCESS"
    """The file that marks a log's partition as ready.

    With null, a partition is ready once its time is over and its files have stopped changing.
    """
    on_missing: Literal["wait", "skip", "fail"] = "wait"
    """What to do about a partition that is overdue. `skip` takes it for empty."""
    overdue_minutes: NonNegativeFloat = 60
    """A partition that is not ready so long after its end is overdue."""
    late_hours: float = Field(24, ge=0, le=24 * _LONGEST_DAYS)
    """For so long after a partition of rows is written, what arrives for it is still taken in."""
    min_matched: float = Field(0.01, ge=0, le=1)
    """The least share of a label's events that must match an impression.

    The same share of the impressions must match a row of each side table.
    """
    max_bad_rows: float = Field(0.01, ge=0, le=1)
    """It is an error if more than this share of a partition's rows, and more than 10, cannot be read."""
    delimiter: Delimiter = None
    """The character between the cells of a CSV row. By default the file's first line shows it."""
    escape: Literal["backslash"] | None = None
    """`backslash` reads a quote in a quoted cell as Spark writes it, with a backslash before it."""
    encoding: Encoding = None
    """The encoding of text files, such as `cp1252`. UTF-8 and UTF-16 need no mention."""

    def to_dataset(self, columns: tuple[str, ...] | None = None) -> Dataset:
        keys = {"storage_options", "ready_marker", "delimiter", "escape", "encoding", "max_bad_rows"}
        return Dataset(columns=columns, **self.model_dump(include=keys))


class JoinConfig(Section):
    out: Name
    """The folder or URL that gets the partitions of rows."""
    days: Days
    """The days to write, as `passes.days`. `20240101+` never ends."""
    minutes: Minutes = 60
    """Data per partition of rows. It divides 1440."""
    timezone: TimeZone = "UTC"
    """The clock of all partitions' names, and of times that name no zone."""
    memory_mb: int = Field(1000, ge=200)
    """The memory for DuckDB, which runs a thread for each 500 MB. What does not fit goes to the disk."""
    impressions: LogSettings
    labels: tuple[EventLabel, ...] = Field(min_length=1)
    """Each label comes from a log of events. `train` counts the first as the click."""
    history: tuple[HistorySettings, ...] = ()
    """Lists of what came before each impression."""
    tables: tuple[SideTable, ...] = ()
    """Side tables, whose columns are added as they were at each impression's time."""
    data: ReadingSettings = ReadingSettings()

    @cached_property
    def span(self) -> MinuteRange:
        return parse_days(self.days)

    def label_number(self, name: str) -> int:
        return [label.name for label in self.labels].index(name)

    def chain(self, number: int) -> list[int]:
        """The numbers of a label, of the one that it is given, and so on."""
        given = self.labels[number].given
        return [number, *(self.chain(self.label_number(given)) if given else ())]

    def reach(self, number: int | None = None) -> int:
        """How many microseconds past its time a row waits for a label's events, or for those of any label."""
        waiting = (
            window_micros(label.window)
            for at, label in enumerate(self.labels)
            if label.late == "wait" and (number is None or number in self.chain(at))
        )
        return max(waiting, default=0)

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        names = [label.name for label in self.labels]
        for at, label in enumerate(self.labels):
            if label.given is not None and label.given not in names[:at]:
                raise ValueError(
                    f'labels[{at}].given: "{label.given}" is no label before this one; list that one earlier'
                )
        for at, history in enumerate(self.history):
            if history.of not in names:
                raise ValueError(
                    f'history[{at}].of: "{history.of}" is no label; write one of {", ".join(names)}'
                )
        names += [history.name for history in self.history]
        for at, name in enumerate(names):
            if loosely(name) in map(loosely, names[:at]):
                raise ValueError(f'two labels or histories are named "{name}"; rename one')
        if any(minute % self.minutes for minute in self.span if minute is not None):
            raise ValueError(f"days: must start and end with a partition of {self.minutes} minutes")
        return self


def load(source: str | Path, overrides: Mapping[str, Any] = {}) -> JoinConfig:
    return load_as(JoinConfig, source, overrides, _anchor)


def _anchor(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings["out"] = absolute(settings["out"], folder)
    for log in settings[IMPRESSIONS], *settings["labels"]:
        log["path"] = absolute(log["path"], folder, template=True)
    for table in settings["tables"]:
        table["path"] = absolute(table["path"], folder)
    return settings
