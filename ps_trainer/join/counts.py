"""Counts what became of the inputs' rows, and refuses a join that matches almost nothing."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from ps_trainer.errors import UserError
from ps_trainer.join.settings import IMPRESSIONS, JoinConfig
from ps_trainer.join.state import Progress

ROWS = "rows"
_MISHAPS = ("bad", "twice", "out of order", "late", "out of range", "without an impression", "not found")
_EXPECTED_MATCHES = 10  # Rows are pooled until the least allowed share of them is so many.
_WITHOUT_ANY, _WITHOUT_ANY_AT_THE_END = 100, 5  # so many rows are enough if none has ever matched


class Counts:
    """The counts of one partition, by the input's place in the config, or ROWS for what was written."""

    def __init__(self, config: JoinConfig, progress: Progress) -> None:
        self._config, self._progress = config, progress
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._foreseen: dict[str, float] = {}

    def of(self, key: str) -> Counter[str]:
        return self._counts[key]

    def has_matched(self, key: str) -> bool:
        return bool(self._progress.counts.get(key, {}).get("matched") or self.of(key)["matched"])

    def add_evidence(self, key: str, tried: float, matched: int) -> None:
        before = self._progress.evidence.get(key, (0, 0))
        self._progress.evidence[key] = before[0] + tried, before[1] + matched
        self.of(key)["matched"] += matched

    def foresee(self, key: str, unmatched: float) -> None:
        """Notes events that later partitions are to count, none of which has a match."""
        self._foreseen[key] = unmatched

    def settle(self, is_last: bool) -> str:
        """Adds the counts to the totals, judges those, and describes the partition."""
        totals, least = self._progress.counts, self._config.data.min_matched
        for key, counts in self._counts.items():
            totals[key] = dict(Counter(totals.get(key, {})) + counts)
        for key, (tried, matched) in list(self._progress.evidence.items()):
            tried += self._foreseen.pop(key, 0)
            is_enough = tried * least >= _EXPECTED_MATCHES
            if not self.has_matched(key):
                is_enough |= tried >= (_WITHOUT_ANY_AT_THE_END if is_last else _WITHOUT_ANY)
            if is_enough and matched < tried * least:
                problem = f"{key}: only {matched:,} of {tried:,.0f} {self._explain(key)}"
                raise UserError(f"{problem}. If so few are right, lower data.min_matched")
            if is_enough:
                del self._progress.evidence[key]
        summary = describe(self._config, self._counts)
        self._counts.clear()
        return summary

    def _explain(self, key: str) -> str:
        config = self._config
        for at, label in enumerate(config.labels):
            if key == label_key(at):
                given = f" with {label.given}" if label.given else ""
                return (
                    f'events of "{label.name}" have an impression{given} of the same {", ".join(label.keys)} '
                    f"in the {label.window} before them; check that both logs have the same values in these "
                    "keys, and the same clock"
                )
        for at, table in enumerate(config.tables):
            if key == table_key(at):
                times = f', and that "{table.time}" comes before the impressions' if table.time else ""
                return (
                    f"impressions are found by the keys {', '.join(table.keys)}; "
                    f"check that both have the same values in these columns{times}"
                )
        return f'have a time near that of their partition; check "{config.impressions.time}", and timezone'


def label_key(number: int) -> str:
    return f"labels[{number}]"


def table_key(number: int) -> str:
    return f"tables[{number}]"


def describe(config: JoinConfig, counts: Mapping[str, Mapping[str, int]]) -> str:
    written = Counter(counts.get(ROWS, {}))
    positives = ", ".join(
        f"{written[label_key(at)]:,} with {label.name}" for at, label in enumerate(config.labels)
    )
    parts = [f"{written[ROWS]:,} rows, {positives}"]
    names = {IMPRESSIONS: IMPRESSIONS} | {label_key(at): label.name for at, label in enumerate(config.labels)}
    for key, name in (names | {table_key(at): table_key(at) for at in range(len(config.tables))}).items():
        own = Counter(counts.get(key, {}))
        if mishaps := [f"{own[word]:,} {word}" for word in _MISHAPS if own[word]]:
            parts.append(f"{name}: {', '.join(mishaps)}")
    return "; ".join(parts)
