"""Adds what has arrived in the logs to the state, without the rows that it has already.

The table of the impressions has `key_N` for each label, `owner_key_N` for each history, and `table_key_N`
for each side table. A label's table of events has `key`. Both may have a history's `owner_N` and `value_N`.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ps_trainer.join.counts import Counts, label_key
from ps_trainer.join.inputs.staging import Delivery, Input, Stager
from ps_trainer.join.settings import IMPRESSIONS, HistorySettings, JoinConfig
from ps_trainer.join.state import State

LOGGED = "logged_"  # starts the name of each of the impressions' own columns
IS_DUE = "(time >= $start OR serial >= $serial)"
"""Given a Step's values and a row from before its end: whether no earlier step has dealt with that row."""


class Step(NamedTuple):
    """The writing of one partition of rows. Times are microseconds since 1970."""

    start: int  # of the partition; the rows from before it have been written
    end: int
    serial: int  # the first number of what has arrived for this step
    since: int  # the earliest time of that, or `start`


def inputs_of(config: JoinConfig) -> list[Input]:
    """The impressions, and then each label's events."""

    def copies(histories: dict[int, HistorySettings]) -> dict[str, str]:
        pairs = ({f"owner_{at}": each.by, f"value_{at}": each.value} for at, each in histories.items())
        return {name: column for pair in pairs for name, column in pair.items()}

    histories = dict(enumerate(config.history))
    keys = {f"key_{at}": label.keys for at, label in enumerate(config.labels)}
    keys |= {f"owner_key_{at}": (each.by,) for at, each in histories.items()}
    keys |= {f"table_key_{at}": table.keys for at, table in enumerate(config.tables)}
    inputs = [Input(IMPRESSIONS, config.impressions, keys, {}, copies(histories), LOGGED)]
    for number, label in enumerate(config.labels):
        own = {at: each for at, each in histories.items() if each.of == label.name}
        owners = {f"owner_key_{at}": each.by for at, each in own.items()}
        values = {f"value_key_{at}": each.value for at, each in own.items()}
        inputs.append(Input(label_key(number), label, {"key": label.keys}, owners | values, copies(own)))
    return inputs


class Intake:
    """Takes in one log. Its table in the state goes by its place in the config."""

    def __init__(self, config: JoinConfig, state: State, counts: Counts, source: Input) -> None:
        self._state, self._counts, self._key = state, counts, source.key
        self._stager = Stager(config, state, counts, source)
        self._late = round(config.data.late_hours * 3600e6)

    def add(self, deliveries: Sequence[Delivery], first: int, written: int) -> int:
        """Keeps the rows from the time `first` on, and returns the earliest of their times and `written`.

        Rows have been written up to the time `written`, which the new ones keep in a column of that name.
        """
        db, counts = self._state.db, self._counts.of(self._key)
        if not (files := self._stager.stage(deliveries, db.scratch_file)):
            return written
        staged = db.view(files, ())
        # A time far in the future is a mistake, and would keep its file in the state for ever.
        rows = f"""(
            SELECT * EXCLUDE (partition_end), {_digest(db.types(staged))} AS digest,
                $written::BIGINT AS written
            FROM {staged} WHERE time >= $first AND time < partition_end + $late)"""
        values = {"first": first, "late": self._late, "written": written}
        new = db.table(f"SELECT time, digest, serial FROM {rows}", **values)
        count, earliest, latest = db.one(f"SELECT count(*), min(time), max(time) FROM {new}")
        counts["out of range"] += counts["read"] - counts["bad"] - count
        if self._key == IMPRESSIONS or not count:
            # Rows out of range may be a late delivery. They show a wrong clock only if none has ever fitted.
            doubtful = 0 if self._counts.has_matched(self._key) else counts["out of range"]
            self._counts.add_evidence(self._key, count + doubtful, count)
        if not count:
            return written
        old = self._state.view(self._key, ["digest", "serial"], earliest, latest)
        twice = db.table(f"""
            SELECT serial FROM {new} JOIN (
                SELECT time, digest, min(serial) AS original
                FROM (FROM {new} UNION ALL SELECT time, digest, serial FROM {old})
                GROUP BY ALL HAVING count(*) > 1
            ) USING (time, digest) WHERE serial > original""")
        counts["twice"] += db.one(f"SELECT count(*) FROM {twice}")[0]
        self._state.append(self._key, f"FROM {rows} WHERE serial NOT IN (FROM {twice})", **values)
        return min(earliest, written)


def _digest(columns: Iterable[str]) -> str:
    """The SQL of a number that is equal for equal rows. An empty cell is as good as an absent column.

    A history's owner and value are left out, since other columns stand for them in any spelling.
    """
    own = [name for name in columns if not re.fullmatch(r"time|serial|partition_end|(owner|value)_\d+", name)]
    terms = [f"if({name} IS NULL, 0, hash(xor(hash({name}), hash('{name}'))))::UBIGINT" for name in own]
    while len(terms) > 1:  # in pairs, since DuckDB limits the depth of an expression
        terms = [*terms[2:], f"xor({terms[0]}, {terms[1]})"]
    return terms[0]
