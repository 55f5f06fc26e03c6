"""What `/metrics` shows. Each process counts in shared memory, so any of them can report the totals.

The multiprocess mode of `prometheus_client` takes a call for each score and each feature, which costs about
ten times as much for a request of 100 rows. So the library only formats these counts.
"""

import mmap
import time
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ps_trainer.clock import end_timestamp
from ps_trainer.metrics.features import FIRST_BUCKET, UNKNOWN
from ps_trainer.serving.http.callers import CALLER_COUNTS, LaggingCallers, totals
from ps_trainer.serving.model import ServedModel
from ps_trainer.spec import DataSpec

_PREFIX = "ps_trainer_serve_"
_ROUTES = {"predict": 0, "infer": 1, "retrieve": 2, "other": 3}
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)
_PROBABILITIES = np.array([1e-4, 3e-4, 0.001, 0.003, 0.01, 0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99])
_AMOUNTS = np.array([-1000, -100, -10, -1, 0, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5, 1e6])

# A histogram has a count for each bound, then a count for +Inf, then the sum.
_OF_A_SCORER = np.dtype(
    [
        ("requests", "f8", (len(_ROUTES), 600)),  # by route and status
        ("seconds", "f8", (len(_ROUTES), len(_SECONDS) + 2)),
        ("batches", "f8"),
        ("scores", "f8", (1 << 10, len(_PROBABILITIES) + 2)),  # by label
        ("sums", "f8", (1 << 10, 2)),  # by label: of the positive scores, and of the negative without signs
        ("ids", "f8", (1 << 16, 2)),  # by feature: all, and unknown
        ("callers", CALLER_COUNTS),
    ]
)
_OF_THE_LOADER = np.dtype(
    [(name, "f8") for name in ("loaded_at", "pass_end", "checked_at", "loads", "failures", "failing")]
    + [("items", "f8"), ("dump_interval", "f8"), ("dump", "S32")]
)


class ServerMetrics:
    """A collector in the sense of `prometheus_client`. It is made before the processes are forked."""

    def __init__(self, scorers: int) -> None:
        self._loader = _shared(_OF_THE_LOADER, 1)[0]
        self._loader["checked_at"] = time.time()
        self._all = _shared(_OF_A_SCORER, scorers)
        # Every scorer is given every model, in the same order, so they all assign the same indices.
        self._label_places: dict[tuple[str, bool], int] = {}
        self._feature_places: dict[str, int] = {}
        self._labels: dict[str, tuple[int, np.ndarray]] = {}  # for each label: its index and bucket bounds
        self._features: dict[str, int] = {}
        self._feature_rows = np.empty(0, np.intp)
        self.count_as(0)

    def count_as(self, scorer: int) -> None:
        own = self._all[scorer : scorer + 1]
        self._requests, self._seconds, self._batches = own["requests"][0], own["seconds"][0], own["batches"]
        self._scores, self._sums, self._ids = own["scores"][0], own["sums"][0], own["ids"][0]
        self.lagging_callers = LaggingCallers(own["callers"][0])

    @property
    def is_ready(self) -> bool:
        """Whether every scorer has a model."""
        return bool(self._loader["loads"])

    def make_room(self, data: DataSpec) -> None:
        """Assigns counters to the labels and features of a model that is about to be served."""
        labels = zip(data.label_names, data.regressions, strict=True)
        self._labels = {
            name: (_place(self._label_places, (name, regression)), _AMOUNTS if regression else _PROBABILITIES)
            for name, regression in labels
        }
        self._features = {each.name: _place(self._feature_places, each.name) for each in data.sparse}
        self._feature_rows = np.array(list(self._features.values()), np.intp)

    def count_load(self, model: ServedModel, items: int = 0) -> None:
        self._loader["items"], self._loader["dump_interval"] = items, 60 * model.spec.dump_minutes
        self._loader["pass_end"] = end_timestamp(model.dump.manifest.pass_.end, model.spec.timezone)
        self._loader["dump"], self._loader["loaded_at"] = model.name, time.time()
        self._loader["loads"] += 1

    def count_refresh(self, *, failed: bool) -> None:
        self._loader["failing"] = failed
        self._loader["failures"] += failed
        if not failed:
            self._loader["checked_at"] = time.time()

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests[_ROUTES[route], status] += 1
        if status == 200:
            self._seconds[_ROUTES[route], bisect_left(_SECONDS, seconds)] += 1
            self._seconds[_ROUTES[route], -1] += seconds

    def count_batch(self, scores: np.ndarray, counts: np.ndarray) -> None:
        self._batches += 1
        self.count_ids(counts)
        for (place, bounds), own in zip(self._labels.values(), scores.T, strict=True):
            self._scores[place, :-1] += np.bincount(bounds.searchsorted(own), minlength=len(bounds) + 1)
            self._scores[place, -1] += own.sum()
            self._sums[place] += own[own > 0].sum(), -own[own < 0].sum()

    def count_ids(self, counts: np.ndarray) -> None:
        """`counts` is what a `FeatureCounter` found."""
        sparse = counts[: len(self._features)]
        self._ids[self._feature_rows, 0] += sparse[:, FIRST_BUCKET:].sum(axis=1)
        self._ids[self._feature_rows, 1] += sparse[:, UNKNOWN]

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        yield from self._of_the_model()
        yield from self._of_scores()
        yield from self._of_ids()

    def _of_requests(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(_PREFIX + "requests", "Answered requests", labels=["route", "status"])
        seconds = HistogramMetricFamily(_PREFIX + "request_seconds", "Time to give scores", labels=["route"])
        for route, place in _ROUTES.items():
            counts = self._all["requests"][:, place].sum(axis=0)
            # Common statuses are exported from 0, since Prometheus's rate() misses a series' first value.
            for status in sorted({200, 400, 500, 503, *np.flatnonzero(counts).tolist()}):
                requests.add_metric([route, str(status)], counts[status])
            if route != "other":
                _add_histogram(seconds, {"route": route}, _SECONDS, self._all["seconds"][:, place])
        lacking = CounterMetricFamily(_PREFIX + "lacking_requests", "Requests without an added column")
        for labels, count in totals(self._all["callers"]):
            lacking.add_sample(lacking.name + "_total", labels, count)
        yield from (requests, seconds, lacking)
        yield CounterMetricFamily(_PREFIX + "batches", "Calls of the net", self._all["batches"].sum())

    def _of_the_model(self) -> Iterator[Metric]:
        loader, now = self._loader, time.time()
        yield _gauge("ready", "1 once a model is served", self.is_ready)
        yield _gauge("refresh_failing", "1 while the latest dump cannot be loaded", loader["failing"])
        yield _gauge(
            "refresh_age_seconds", "Time since the server was last up to date", now - loader["checked_at"]
        )
        yield CounterMetricFamily(_PREFIX + "refresh_failures", "Failed refreshes", loader["failures"])
        yield CounterMetricFamily(_PREFIX + "loads", "Switches to another dump", loader["loads"])
        if self.is_ready:
            yield _gauge(
                "model_age_seconds", "Time since the end of the served pass", max(now - loader["pass_end"], 0)
            )
            yield _gauge("dump_interval_seconds", "The time between the job's dumps", loader["dump_interval"])
            yield _gauge("loaded_seconds", "Time since the served dump was loaded", now - loader["loaded_at"])
            dump = GaugeMetricFamily(_PREFIX + "dump_info", "The served dump", labels=["dump"])
            dump.add_metric([loader["dump"].decode()], 1)
            yield dump
        if loader["items"]:
            yield _gauge("items", "The size of the served catalogue", loader["items"])

    def _of_scores(self) -> Iterator[Metric]:
        scores = HistogramMetricFamily(_PREFIX + "score", "The scores that were given", labels=["label"])
        # A regression's sum may fall, which rate() would take for a restart. These two only rise.
        positive, negative = (
            CounterMetricFamily(f"{_PREFIX}{sign}_scores", f"The sum of the {sign} scores", labels=["label"])
            for sign in ("positive", "negative")
        )
        for label, (place, bounds) in self._labels.items():
            _add_histogram(scores, {"label": label}, bounds, self._all["scores"][:, place])
            above, below = self._all["sums"][:, place].sum(axis=0)
            positive.add_metric([label], above)
            negative.add_metric([label], below)
        yield from (scores, positive, negative)

    def _of_ids(self) -> Iterator[Metric]:
        ids = CounterMetricFamily(_PREFIX + "ids", "Ids that were looked up", labels=["feature"])
        unknown = CounterMetricFamily(_PREFIX + "unknown_ids", "Ids that the dump lacked", labels=["feature"])
        share = GaugeMetricFamily(
            _PREFIX + "unknown_share", "Their share since the start", labels=["feature"]
        )
        for feature, place in self._features.items():
            looked_up, lacking = self._all["ids"][:, place].sum(axis=0)
            for family, value in ((ids, looked_up), (unknown, lacking), (share, lacking / max(looked_up, 1))):
                family.add_metric([feature], value)
        yield from (ids, unknown, share)


def _shared(dtype: np.dtype, count: int) -> np.ndarray:
    """Zeros that forked processes share. A page takes memory only once it is used."""
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype)


def _place(places: dict[Any, int], name: Any) -> int:
    return places.setdefault(name, len(places))


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, text, value)


def _add_histogram(family: Metric, labels: dict[str, str], bounds: Any, by_scorer: np.ndarray) -> None:
    """The library's own method leaves out the count and the sum if a bound is negative."""
    *counts, total = by_scorer.sum(axis=0)
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    for name, count in zip(names, np.cumsum(counts), strict=True):
        family.add_sample(family.name + "_bucket", labels | {"le": name}, count)
    family.add_sample(family.name + "_count", labels, sum(counts))
    family.add_sample(family.name + "_sum", labels, total)
