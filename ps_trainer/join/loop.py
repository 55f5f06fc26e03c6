"""The loop of `join`: for each partition of rows it waits for the logs, joins them, commits and publishes."""

import logging
import time
from contextlib import suppress
from threading import Event

from ps_trainer.clock import start_micros
from ps_trainer.data.files import list_named
from ps_trainer.join.counts import Counts, describe, label_key
from ps_trainer.join.histories import History
from ps_trainer.join.inputs.feeds import EndOfLog, Feed, Stopped
from ps_trainer.join.intake import Intake, Step, inputs_of
from ps_trainer.join.labels import Labeller, repeated_table
from ps_trainer.join.publishing import Publisher
from ps_trainer.join.rows import WRITTEN, RowMaker
from ps_trainer.join.settings import IMPRESSIONS, JoinConfig, window_micros
from ps_trainer.join.state import State, open_state
from ps_trainer.outages import OutagePolicy, waiting_for_outages

log = logging.getLogger("ps_trainer")

_OUTAGE_SECONDS = 3600
_MERGED_ROWS = 1_000_000  # Files that expire are merged only up to this size.
_REST = 10  # After writing the latest histories, a join that follows leaves them for so many times as long.


def run(config: JoinConfig, stopping: Event) -> int:
    """Joins until `days` ends or `stopping` is set. Returns how many partitions `out` has."""
    logs = {IMPRESSIONS: config.impressions} | {label_key(at): each for at, each in enumerate(config.labels)}
    feeds = {key: Feed(config, key, settings, stopping) for key, settings in logs.items()}
    for table in config.tables:
        list_named(table.path, config.data.to_dataset())
    policy = OutagePolicy(
        _OUTAGE_SECONDS, stopping, lambda what: log.warning("waiting for %s", what) if what else None
    )
    with open_state(config) as state, waiting_for_outages(policy):
        JoinLoop(config, state, feeds).run(stopping)
        log.info("In all: %s", describe(config, state.progress.counts))
        return (state.progress.minute - config.span.start) // config.minutes


class JoinLoop:
    def __init__(self, config: JoinConfig, state: State, feeds: dict[str, Feed]) -> None:
        self._config, self._state, self._progress, self._feeds = config, state, state.progress, feeds
        self._counts = Counts(config, state.progress)
        self._labeller = Labeller(config, state, self._counts)
        self._intakes = {each.key: Intake(config, state, self._counts, each) for each in inputs_of(config)}
        self._histories = [History(config, state, self._labeller, at) for at in range(len(config.history))]
        self._maker = RowMaker(config, state, self._counts, self._labeller, self._histories)
        self._publisher = Publisher(config, state, self._counts)
        self._origin = self._micros(config.span.start)
        self._has_new_histories, self._histories_due = True, 0.0
        for key, feed in feeds.items():
            self._progress.positions.setdefault(key, feed.first_position())

    def run(self, stopping: Event) -> None:
        last = self._config.span.end
        self._publisher.describe()
        self._publisher.publish()
        try:
            while not stopping.is_set() and (last is None or self._progress.minute < last):
                self._step(is_last=self._progress.minute + self._config.minutes == last)
        except Stopped:
            return
        except EndOfLog as end:
            self._counts.settle(is_last=True)
            log.warning(
                "the rows from %s on are held back, since their windows need %s. Run again when that is "
                "there, or with data.on_missing=skip if no more events will come",
                self._publisher.layout.name(self._progress.minute),
                end,
            )
        self._histories_due = 0
        self._publish_histories()

    def _step(self, is_last: bool) -> None:
        config, progress, minute = self._config, self._progress, self._progress.minute
        start, end = self._micros(minute), self._micros(minute + config.minutes)
        self._wait(end)
        deliveries = {
            key: feed.take(progress.positions[key], progress.horizon, is_last)
            for key, feed in self._feeds.items()
        }

        serial, since = progress.serial, start
        progress.horizon = max(progress.horizon, start - round(config.data.late_hours * 3600e6))
        for key, intake in self._intakes.items():
            first = max(progress.horizon, self._origin) if key == IMPRESSIONS else progress.horizon
            since = min(since, intake.add(deliveries[key], first, start))
            self._state.db.clear()
        self._join(Step(start, end, serial, since))
        summary = self._counts.settle(is_last)

        self._shrink()
        progress.minute += config.minutes
        self._state.commit()
        self._publisher.publish()
        self._has_new_histories = True
        log.info("%s: %s", self._publisher.layout.name(minute), summary)

    def _wait(self, end: int) -> None:
        config, positions = self._config, self._progress.positions
        # Later impressions are needed since they may take events from earlier ones, but their log may end.
        furthest = end + config.reach()
        with suppress(EndOfLog):
            self._feeds[IMPRESSIONS].advance(
                positions[IMPRESSIONS], furthest, furthest, self._publish_histories
            )
        for at in range(len(config.labels)):
            key, needed = label_key(at), end + config.reach(at)
            wanted = furthest if any(history.label == at for history in self._histories) else needed
            self._feeds[key].advance(positions[key], needed, wanted, self._publish_histories)

    def _join(self, step: Step) -> None:
        repeats = {}
        for at, label in enumerate(self._config.labels):
            matched = self._labeller.settle(at, step)
            for history in self._histories:
                if history.label == at:
                    history.add(matched)
            if label.late == "repeat":
                repeats[at] = self._labeller.new_repeats(at, matched, step)
        self._publisher.prepare(self._maker.rows(step, repeats))
        self._state.db.clear()

    def _shrink(self) -> None:
        labels, horizon = self._config.labels, self._progress.horizon
        first = horizon - max(window_micros(label.window) for label in labels)
        for table in (*self._feeds, WRITTEN, *map(repeated_table, range(len(labels)))):
            self._state.shrink(table, first, _MERGED_ROWS, lambda rows: f"FROM {rows}")
        for history in self._histories:
            history.shrink(horizon)
        self._state.db.clear()

    def _publish_histories(self) -> None:
        """Their cost grows with the number of owners, so they are written only when the join has time."""
        if self._has_new_histories and (began := time.monotonic()) >= self._histories_due:
            for history in self._histories:
                self._publisher.publish_history(history)
                self._state.db.clear()
            self._has_new_histories = False
            self._histories_due = time.monotonic() + _REST * (time.monotonic() - began)

    def _micros(self, minute: int) -> int:
        return start_micros(minute, self._config.timezone)
