"""The metrics that Prometheus scrapes. They are computed for each scrape, so they cost a pass nothing."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ps_trainer.config.passes import PassSettings
from ps_trainer.monitor.state import EVENT_KINDS, JobState
from ps_trainer.monitor.wording import PHASES, Summary
from ps_trainer.store.donefile import Record

_OF_THE_LAST_PASS = {
    "auc": "AUC of the last pass with rows",
    "gauc": "Mean AUC within the groups of the last pass with rows",
    "logloss": "Log loss of the last pass with rows",
    "rmse": "Root mean squared error of the last pass with rows",
    "actual_rate": "Mean label of the last pass with rows",
    "predicted_rate": "Mean score of the last pass with rows",
}
_OF_A_FEATURE = {
    "empty": "1 while a feature that used to have values has none",
    "coverage": "The share of rows with a value, in the last pass with rows",
    "unknown": "The share of ids without a key, in the last pass with rows",
    "drift": "From 0 to 1, how far the values of the last pass with rows are from those before",
}


class PrometheusMetrics:
    """A collector in the sense of `prometheus_client`."""

    def __init__(
        self, state: JobState, record: Record, earlier: Iterable[Summary], passes: PassSettings
    ) -> None:
        """`earlier` holds the summaries of the passes before this process started, newest first."""
        self.state, self._passes = state, passes
        self._totals: Counter[str] = Counter()
        self._last: Summary = {}
        self._last_with_rows: Summary = {}
        self._held = False
        # These start from the donefile, so that a job which restarts into a long wait still shows its lag.
        self._trained_until = record.through.end if record.through else None
        self._served_until = record.dump.pass_.end if record.dump else None
        # A restart must not end the alert for a feature that is still empty.
        self._features: Summary = next((each["features"] for each in earlier if each["rows"]), {})

    def add(self, summary: Summary) -> None:
        self._last, self._trained_until = summary, summary["end"]
        if summary["rows"]:
            self._last_with_rows, self._features = summary, summary["features"]
        if summary["published"]:
            self._served_until = summary["end"]
        self._held = bool(summary["held"]) or (self._held and not summary["published"])
        self._totals.update({phase: summary[f"{phase}_seconds"] for phase in PHASES})
        self._totals.update(passes=1, rows=summary["rows"], bad_rows=summary["bad_rows"])

    def note_acceptance(self) -> None:
        self._held, self._served_until = False, self._trained_until

    def collect(self) -> Iterator[Metric]:
        state, last, totals = self.state, self._last, self._totals
        busy = time.time() - (state.since or time.time())
        waiting = state.state == "waiting"
        lag, dump_lag = (end and state.lag_seconds(end) for end in (self._trained_until, self._served_until))
        yield _gauge("pass_length_seconds", "The time that one pass's data covers", 60 * self._passes.minutes)
        yield _gauge("dump_interval_seconds", "The time between dumps", 60 * self._passes.dump_minutes)
        yield _gauge("lag_seconds", "Time since the end of the last trained pass", lag)
        yield _gauge("dump_lag_seconds", "Time since the end of the served pass", dump_lag)
        yield _gauge("waiting_seconds", "How long the job has waited for a partition", busy if waiting else 0)
        yield _gauge("working_seconds", "How long the current step of a pass has run", 0 if waiting else busy)
        yield _gauge("held", "1 from a hold by the guard until the next dump", self._held)
        for name, text in _OF_THE_LAST_PASS.items():
            yield _gauge(name, text, self._last_with_rows.get(name))
        yield _gauge("pass_rows", "Rows of the last pass with rows", self._last_with_rows.get("rows"))
        for key, text in _OF_A_FEATURE.items():
            family = GaugeMetricFamily(f"ps_trainer_feature_{key}", text, labels=["feature"])
            for name, own in self._features.items():
                if own[key] is not None:
                    family.add_metric([name], own[key])
            yield family
        yield _gauge("keys", "Keys in all tables", last.get("keys"))
        yield _gauge("memory_bytes", "Resident memory of all servers", last.get("memory_bytes"))
        yield _gauge("lr_factor", "The factor on all learning rates", last.get("lr_factor"))
        yield CounterMetricFamily("ps_trainer_passes", "Finished passes", totals["passes"])
        yield CounterMetricFamily("ps_trainer_rows", "Trained rows", totals["rows"])
        yield CounterMetricFamily("ps_trainer_bad_rows", "Rows that could not be read", totals["bad_rows"])
        seconds = {phase: totals[phase] for phase in PHASES}
        yield _counters("pass_seconds", "Where the time of finished passes went", "phase", seconds)
        events: dict[str, float] = {kind: state.event_counts.get(kind, 0) for kind in EVENT_KINDS}
        yield _counters("events", "Events since the output was made, across restarts", "kind", events)


def _gauge(name: str, text: str, value: float | None) -> Metric:
    """An undefined value has no sample."""
    return GaugeMetricFamily(f"ps_trainer_{name}", text, value)


def _counters(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"ps_trainer_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
