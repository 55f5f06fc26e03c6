"""Cuts flat logs into time partitions in bounded memory. No partition appears until all logs were read."""

import os
import stat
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
from ps_trainer.data.files import DataFile
from ps_trainer.data.partition.folder import Layout, PartitionFolder
from ps_trainer.data.partition.logs import Log, open_log
from ps_trainer.data.partition.repeats import drop_repeats
from ps_trainer.data.partition.times import NO_TIME, to_minutes, why_no_time
from ps_trainer.data.rows import too_many_bad
from ps_trainer.data.waste import MOST_LINES
from ps_trainer.errors import UserError
from ps_trainer.storage import is_url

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
    repeats: int = field(default=0, init=False)
    """How many of those rows an earlier cut has written already."""
    extended: list[int] = field(default_factory=list, init=False)
    """The partitions that were ready before, and have got more rows."""
    first_rejected: str = field(default="", init=False)

    @property
    def folder(self) -> PartitionFolder:
        return PartitionFolder(self.out, Layout(self.minutes, self.zone.key))

    def run(self, files: Sequence[DataFile]) -> range:
        """Writes the partitions from the first row's midnight to the last row, and returns their starts."""
        self.out.mkdir(parents=True, exist_ok=True)
        columns = Columns.as_ids([self.time_column], columns=self.columns, escape=self.escape)
        with self.folder.locked(), tempfile.TemporaryDirectory(prefix=".partition-", dir=self.out) as staging:
            for number, file in enumerate(files):
                with open_log(file, columns) as log:
                    if log:
                        self._spread(log, file, Path(staging), f"part-{number:05}")
            starts = self._starts()
            self._publish(Path(staging), starts, columns)
        return starts

    def _spread(self, log: Log, file: DataFile, staging: Path, name: str) -> None:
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
                    why = why_no_time(times[which[0]].as_py(), self.time_column, self.time_format)
                    self.first_rejected = f"{log.describe(int(which[0]))}: {why}"
            if self.rows[NO_TIME] > max(MOST_LINES, 0.9 * self.rows.total()):
                raise self._too_many_rejected()
            if sum(map(len, held.values())) > HELD_BYTES:
                _append(held, staging)
        _append(held, staging)
        for appended in list(staging.glob("*.rows")):
            (staging / appended.stem).mkdir(exist_ok=True)
            log.finish(appended, target := staging / appended.stem / f"{name}.{log.suffix}")
            _restrict(target, file)
            appended.unlink()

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
        return range(starts[0] - starts[0] % MINUTES_PER_DAY, starts[-1] + self.minutes, self.minutes)

    def _publish(self, staging: Path, starts: range, columns: Columns) -> None:
        folder = self.folder
        for start in sorted(self.rows.keys() - {NO_TIME}):
            self.repeats += drop_repeats(staging / str(start), folder.files(start), columns, self.rows[start])
        folder.write_layout()
        for start in folder.to_mark(starts):
            if folder.add(start, staging / str(start)):
                self.extended.append(start)
        if self.rows[NO_TIME]:
            folder.add_rejected(starts[0], staging / str(NO_TIME))


def _restrict(target: Path, log: DataFile) -> None:
    """Lets nobody read a partition's file who may not read the log that it was cut from."""
    if is_url(log.path):
        return
    source = os.stat(log.path)
    mode = stat.S_IMODE(target.stat().st_mode) & (source.st_mode | stat.S_IRWXU)
    if mode & stat.S_IRGRP and not mode & stat.S_IROTH:
        try:
            os.chown(target, -1, source.st_gid)
        except OSError:  # the file stays in another group than the log's
            mode &= ~stat.S_IRWXG
    if mode != stat.S_IMODE(target.stat().st_mode):
        target.chmod(mode)


def _append(held: dict[int, bytearray], staging: Path) -> None:
    while held:
        start, rows = held.popitem()
        with (staging / f"{start}.rows").open("ab") as file:
            file.write(rows)
