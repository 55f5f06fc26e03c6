"""Says which impression each event labels."""

from ps_trainer.clock import start_micros
from ps_trainer.join.counts import Counts, label_key
from ps_trainer.join.database import EVER
from ps_trainer.join.intake import IS_DUE, Step
from ps_trainer.join.settings import IMPRESSIONS, JoinConfig, window_micros
from ps_trainer.join.state import State

# An impression's time and number as one value, which is larger for the later of two impressions.
_RANK = "(time::HUGEINT << 62) + serial"
_TIME_OF_RANK, _SERIAL_OF_RANK = "(rank >> 62)::BIGINT", "(rank & ((1::HUGEINT << 62) - 1))::BIGINT"


class Labeller:
    """Its methods take and return tables, by their names or as subqueries. Labels go by their number."""

    def __init__(self, config: JoinConfig, state: State, counts: Counts) -> None:
        self._config, self._state, self._db, self._counts = config, state, state.db, counts
        self._keys = [f"key_{at}" for at in range(len(config.labels))]

    def events(self, label: int, first: int, last: int = EVER) -> str:
        return self._state.view(label_key(label), ["serial", "key", "written"], first, last)

    def match(self, label: int, events: str) -> str:
        """Gives each event's `serial`, `time` and `written`, with its `impression` and when that was `shown`.

        These two are null for an event that labels none.
        """
        db, key, given = self._db, f"key_{label}", self._config.labels[label].given
        first, last = self._times(events)
        shown = self._state.view(IMPRESSIONS, ["serial", *self._keys], first - self._window(label), last)
        rivals = f"""
            SELECT serial, time, {", ".join(self._keys)}, time AS since FROM {shown}
            WHERE {key} IN (SELECT key FROM {events})"""
        if given:  # An impression can be labelled only since it has got the other label.
            rivals = db.table(rivals)
            firsts = self.first_events(self._config.label_number(given), rivals, last)
            rivals = f"""
                SELECT rival.* REPLACE (given.time AS since)
                FROM {rivals} rival JOIN {firsts} given USING (serial)"""
        latest = f"""
            SELECT {key} AS key, since, max({_RANK}) OVER (PARTITION BY {key} ORDER BY since) AS rank
            FROM ({rivals})"""
        return db.table(
            f"""SELECT serial, time, written, {_SERIAL_OF_RANK} AS impression, {_TIME_OF_RANK} AS shown FROM (
                SELECT serial, time, written, if(time - {_TIME_OF_RANK} <= $window, rank, NULL) AS rank
                FROM {events} event
                ASOF LEFT JOIN ({latest}) latest ON event.key = latest.key AND time >= since
            )""",
            window=self._window(label),
        )

    def first_events(self, label: int, impressions: str, until: int = EVER) -> str:
        """Gives the `serial` of each of these impressions that has the label, and its first event's `time`.

        The result may hold other impressions too, and is not to be trusted about those.
        """
        first, last = self._times(impressions)
        events = self._db.table(f"""
            SELECT serial, time, key, written
            FROM {self.events(label, first, min(last + self._window(label), until))}
            WHERE key IN (SELECT key_{label} FROM {impressions})""")
        return _firsts(self.match(label, events))

    def settle(self, label: int, step: Step) -> str:
        """Matches the events before the step's end that are new, or that what is new may concern.

        The result is that of `match`, with `is_due` for the events that no earlier step has counted.
        """
        db, key, counts = self._db, label_key(label), self._counts
        pairs = self.match(label, self.events(label, step.since, step.end - 1))
        matched = db.table(f"SELECT *, {IS_DUE} AS is_due FROM {pairs}", **step._asdict())
        row_time = "shown" if self._config.labels[label].late == "wait" else "time"
        unmatched, late = db.one(f"""
            SELECT count(*) - count(impression), count(impression) FILTER ({row_time} < written)
            FROM {matched} WHERE is_due""")
        counts.of(key).update({"without an impression": unmatched, "late": late})
        counts.add_evidence(key, *self._evidence(label, f"(FROM {matched} WHERE is_due)"))
        if not counts.has_matched(key):  # Wrong keys should show before a row is written.
            tried, found = self._evidence(label, self.match(label, self.events(label, step.end)))
            counts.foresee(key, 0 if found else tried)
        return matched

    def new_repeats(self, label: int, matched: str, step: Step) -> str:
        """Gives each impression that is to come again: its `serial`, `shown`, and the `time` of its event."""
        done = self._state.view(repeated_table(label), ["serial"], step.since - self._window(label))
        repeats = self._db.table(f"FROM {_firsts(matched)} WHERE serial NOT IN (SELECT serial FROM {done})")
        self._state.append(repeated_table(label), f"SELECT serial, time FROM {repeats}")
        return repeats

    def _evidence(self, label: int, matched: str) -> tuple[float, int]:
        """How many events could have an impression, and how many have.

        Soon after the start of `days`, an event's impression may lie before it. Such an event counts in part.
        """
        return self._db.one(
            f"""SELECT coalesce(sum(least(greatest((time - $origin) / $window, 0), 1)), 0), count(impression)
            FROM {matched}""",
            origin=start_micros(self._config.span.start, self._config.timezone),
            window=max(self._window(label), 1),
        )

    def _times(self, table: str) -> tuple[int, int]:
        return self._db.one(f"SELECT coalesce(min(time), 0), coalesce(max(time), 0) FROM {table}")

    def _window(self, label: int) -> int:
        return window_micros(self._config.labels[label].window)


def repeated_table(label: int) -> str:
    return f"{label_key(label)}.repeated"


def _firsts(matched: str) -> str:
    return f"""(
        SELECT impression AS serial, shown, min(time) AS time FROM {matched}
        WHERE impression IS NOT NULL GROUP BY ALL)"""
