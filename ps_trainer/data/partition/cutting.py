"""Cuts flat logs into time partitions in bounded memory. No partition appears until all logs were read."""

import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np

from ps_trainer.clock import MINUTES_PER_DAY, to_datetime
from ps_trainer.data.features.columns import Columns
from ps_trainer.data.files import MARKER, DataFile
from ps_trainer.data.partition.logs import TableLog, TextLog
from ps_trainer.data.partition.times import NO_TIME, to_minutes
from ps_trainer.data.rows import too_many_bad
from ps_trainer.data.sources.source import open_source
from ps_trainer.data.waste import MOST_LINES
from ps_trainer.errors import UserError
from ps_trainer.spec import Dataset

REJECTED = "_rejected"
HELD_BYTES = 64 << 20
_MOST_REJECTED = 0.01  # as a share of all rows
_LONGEST_QUIET = 366 * MINUTES_PER_DAY


@dataclass
class Partitioner:
    time_column: str
    out: Path
    minutes: int = 60
    time_format: str | None = None
    zone: ZoneInfo = field(default_factory=lambda: ZoneInfo("UTC"))
    columns: Sequence[str] | None = None
    escape: str | None = None
    rows: Counter[int] = field(default_factory=Counter, init=False)
    """The count of rows in each partition, by its first minute. NO_TIME counts the rejected rows."""
    first_rejected: str = field(default="", init=False)

    @property
    def template(self) -> str:
        if self.minutes == MINUTES_PER_DAY:
            return "%Y%m%d"
        return "%Y%m%d/%H%M" if self.minutes % 60 else "%Y%m%d/%H"

    def run(self, files: Sequence[DataFile]) -> range:
        """Writes partitions for whole days, as `passes.days` counts them, and returns their first minutes."""
        self.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partition-", dir=self.out) as folder:
            staging, columns = (
                Path(folder),
                Columns.as_ids([self.time_column], columns=self.columns, escape=self.escape),
            )
            for number, file in enumerate(files):
                with open_source(file, Dataset.of(columns.data)) as source:
                    if not source.is_blank:
                        log = (TableLog if source.table_format else TextLog)(source, columns)
                        self._spread(log, staging, f"part-{number:05}")
            starts = self._starts()
            self._publish(staging, starts)
        return starts

    def _spread(self, log: TextLog | TableLog, staging: Path, name: str) -> None:
        held: defaultdict[int, bytearray] = defaultdict(bytearray)
        for times in log.times():
            minutes = to_minutes(times, self.time_format, self.zone)
            starts = np.where(minutes == NO_TIME, NO_TIME, minutes - minutes % self.minutes)
            order = np.argsort(starts, kind="stable")
            distinct, firsts = np.unique(starts[order], return_index=True)
            for start, which in zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False):
                held[start] += log.rows(which)
                self.rows[start] += len(which)
                if start == NO_TIME and not self.first_rejected:
                    self.first_rejected = self._why_rejected(log, int(which[0]), times[which[0]].as_py())
            if self.rows[NO_TIME] > max(MOST_LINES, 0.9 * self.rows.total()):
                raise self._too_many_rejected()
            if sum(map(len, held.values())) > HELD_BYTES:
                _append(held, staging)
        _append(held, staging)
        for appended in list(staging.glob("*.rows")):
            (staging / appended.stem).mkdir(exist_ok=True)
            log.finish(appended, staging / appended.stem / f"{name}.{log.suffix}")
            appended.unlink()

    def _why_rejected(self, log: TextLog | TableLog, row: int, value: object) -> str:
        if value is None:
            return f'{log.describe(row)}: there is no value of "{self.time_column}"'
        expected = self.time_format or "epoch seconds or milliseconds, or an ISO time"
        return f"{log.describe(row)}: {str(value)[:60]!r} is not {expected}; see --time-format"

    def _too_many_rejected(self) -> UserError:
        rejected, total = self.rows[NO_TIME], self.rows.total()
        return UserError(f"{rejected:,} of {total:,} rows have no time. The first: {self.first_rejected}")

    def _starts(self) -> range:
        starts = sorted(self.rows.keys() - {NO_TIME})
        if not self.rows.total():
            raise UserError("the files hold no rows")
        if not starts or too_many_bad(self.rows[NO_TIME], self.rows.total(), _MOST_REJECTED):
            raise self._too_many_rejected()
        for before, after in pairwise(starts):
            if after - before > _LONGEST_QUIET:
                raise UserError(
                    f"no row lies between {to_datetime(before)} and {to_datetime(after)}, over a year; "
                    "mend the rows with a stray time, or cut the two periods separately"
                )
        first, last = (start - start % MINUTES_PER_DAY for start in (starts[0], starts[-1]))
        return range(first, last + MINUTES_PER_DAY, self.minutes)

    def _publish(self, staging: Path, starts: range) -> None:
        for day in starts[:: MINUTES_PER_DAY // self.minutes]:
            if (folder := self.out / f"{to_datetime(day):%Y%m%d}").exists():
                raise UserError(
                    f"{folder} exists, and a job may have trained on it; cut all logs of a day in one go, "
                    "after removing that folder, or choose another --out"
                )
        for start in starts:
            folder = self.out / to_datetime(start).strftime(self.template)
            folder.parent.mkdir(exist_ok=True)
            (staging / str(start)).mkdir(exist_ok=True)
            (staging / str(start) / MARKER).touch()
            (staging / str(start)).rename(folder)
        if self.rows[NO_TIME]:
            shutil.copytree(staging / str(NO_TIME), self.rejected_folder(starts), dirs_exist_ok=True)

    def rejected_folder(self, starts: range) -> Path:
        return self.out / REJECTED / f"{to_datetime(starts[0]):%Y%m%d}"


def _append(held: dict[int, bytearray], staging: Path) -> None:
    while held:
        start, rows = held.popitem()
        with (staging / f"{start}.rows").open("ab") as file:
            file.write(rows)
