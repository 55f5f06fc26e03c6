"""Judges a published model on labelled rows: its metrics, and how much each feature adds to them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ps_trainer.data.classes import ambiguous_labels, lost_classes
from ps_trainer.data.rows import Rows, too_many_bad
from ps_trainer.errors import UserError
from ps_trainer.metrics.features import ROWS, feature_names, no_counts, summarize_features
from ps_trainer.metrics.recall import count_hits
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.models.contract import Schema
from ps_trainer.models.objectives.in_batch import item_feature
from ps_trainer.serving.dumps import DumpFollower
from ps_trainer.serving.files import SkippedRows, read_rows, rows_in, warning_of_unknown
from ps_trainer.serving.model import ServedModel
from ps_trainer.serving.results import PART_ROWS
from ps_trainer.serving.retrieval.catalogue import item_reader, read_catalogue
from ps_trainer.serving.retrieval.recall import CatalogueRecall
from ps_trainer.store.output import Output

# The sample is scored once for each feature, so these bound the time as well as the memory.
_SAMPLE_ROWS, _SAMPLE_VALUES = 100_000, 4_000_000


def evaluate(
    output: str | os.PathLike[str],
    rows: Any,
    storage_options: Mapping[str, Any] | None = None,
    *,
    at: str | None = None,
    items: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The metrics of a job's latest dump on labelled rows, as `ps-trainer evaluate --json` prints them.

    `rows` is anything that `Predictor.predict` takes. With `at="DAY/PASS"` that dump is used instead.
    `items` is the path of a catalogue, over which a retrieval model's recall is then taken.
    """

    def rows_and_items(model: ServedModel) -> Iterator[Rows]:
        if items:
            yield from rows_in(model, item_reader(model).data, [items])
        yield from _labelled_rows(model, rows, SkippedRows())

    follower = DumpFollower(Output(output, storage_options), at, only_for=rows_and_items)
    model, skipped = follower.model, SkippedRows()
    scorecard = Scorecard(model.spec.data)
    recall = CatalogueRecall(model, read_catalogue(model, items)) if items else None
    for batch in warning_of_unknown(model, _labelled_rows(model, rows, skipped)):
        add_scores(scorecard, model, batch)
        if recall:
            recall.add(batch)
    metrics = scorecard.summary(model.spec.threshold)
    if recall:
        whole = recall.summary()  # it replaces the recall within batches
        metrics = {name: value for name, value in metrics.items() if name not in whole} | whole
    dump = {"day": follower.pass_.day, "pass": follower.pass_.number}
    return metrics | {"bad_rows": skipped.count, "dump": dump}


def add_scores(scorecard: Scorecard, model: ServedModel, rows: Rows) -> None:
    scorecard.add(rows.labels, model.score(rows), rows.weights, rows.breakdown)
    if model.dump.files.towers:
        scorecard.hits += _hits(model, rows)


def measure_features(output: Output, files: list[str]) -> dict[str, Any]:
    """Each feature's coverage and unknown ids in the files, and what the latest dump loses without it."""
    follower = DumpFollower(output, only_for=lambda model: _labelled_rows(model, files, SkippedRows()))
    model, data, draws = follower.model, follower.model.spec.data, np.random.default_rng(0)
    counts = no_counts(data)

    def counted() -> Iterator[Rows]:
        for batch in _labelled_rows(model, files, SkippedRows()):
            counts[:] += model.count_features(batch)
            yield replace(batch, breakdown=None, dense_empty=None)

    sample = _sample(counted(), draws)
    if sample is None:
        raise UserError("the files hold no rows; name files with labelled rows")
    features, order = summarize_features(data, counts), draws.permutation(len(sample))
    intact, widths = _label_metrics(model, sample), np.cumsum([0, *(each.size for each in data.dense)])
    for number, name in enumerate(feature_names(data)):
        if (dense := number - len(data.sparse)) < 0:
            shuffled = _shuffle_ids(sample, number, order)
        else:
            shuffled, own = replace(sample, dense=sample.dense.copy()), slice(*widths[dense : dense + 2])
            shuffled.dense[:, own] = sample.dense[order, own]
        losses = {label: _loss(intact[label], now) for label, now in _label_metrics(model, shuffled).items()}
        features[name] |= next(iter(losses.values())) | ({"labels": losses} if len(losses) > 1 else {})
    dump = {"day": follower.pass_.day, "pass": follower.pass_.number}
    return {"dump": dump, "rows": int(counts[0, ROWS]), "sampled_rows": len(sample), "features": features}


def _labelled_rows(model: ServedModel, given: Any, skipped: SkippedRows) -> Iterator[Rows]:
    """Tolerates as many bad rows as training does."""
    good = 0
    for rows in read_rows(model.spec.data, given, labelled=True, skipped=skipped):
        good += len(rows)
        yield rows
    total = good + skipped.count
    if too_many_bad(skipped.count, total, model.spec.data.max_bad_rows) or skipped.count == total > 0:
        raise UserError(f"{skipped.count:,} of {total:,} rows cannot be read. The first: {skipped.first}")
    for problem in ambiguous_labels(model.spec.data, skipped.classes):
        raise UserError(problem)
    for problem in lost_classes(model.spec.data, skipped.classes):
        raise UserError(f"{problem}. Mend the rows. The first: {skipped.first}")


def _hits(model: ServedModel, rows: Rows) -> np.ndarray:
    """Takes the rows in batches of the job's size, so that recall is among as many items as in training."""
    towers, size = model.dump.files.towers, model.spec.batch_size
    item = item_feature(Schema.of(model.spec), towers)
    vectors, starts = np.hstack([model.embed(tower, rows) for tower in towers]), range(0, len(rows), size)
    return np.sum(
        [count_hits(vectors[at : at + size], rows.slice(at, at + size), item) for at in starts], axis=0
    )


def _sample(batches: Iterable[Rows], draws: np.random.Generator) -> Rows | None:
    """A uniform sample, since files may be sorted: each row draws a number, and the lowest are kept."""
    parts, lots, highest = list[Rows](), np.empty(0), 1.0

    def excess() -> float:
        values = sum(len(part.ids) + part.dense.size for part in parts)
        return max(len(lots) / _SAMPLE_ROWS, values / _SAMPLE_VALUES)

    for rows in batches:
        drawn = draws.random(len(rows))
        parts.append(rows.take(np.flatnonzero(drawn < highest)))
        lots = np.append(lots, drawn[drawn < highest])
        while excess() > 1:
            highest *= 0.8
            parts, lots = [Rows.concat(parts).take(np.flatnonzero(lots < highest))], lots[lots < highest]
    return Rows.concat(parts) if len(lots) else None


def _shuffle_ids(rows: Rows, feature: int, order: np.ndarray) -> Rows:
    """Gives each row the ids that the row `order` names has for one feature."""
    cells = np.arange(len(rows) * rows.features).reshape(len(rows), -1)
    cells[:, feature] = cells[order, feature]
    places, offsets = rows.places_of(cells.ravel())
    id_weights = None if rows.id_weights is None else rows.id_weights[places]
    return replace(rows, ids=rows.ids[places], offsets=offsets, id_weights=id_weights)


def _label_metrics(model: ServedModel, rows: Rows) -> dict[str, dict[str, Any]]:
    scorecard = Scorecard(model.spec.data)
    for start in range(0, len(rows), PART_ROWS):
        part = rows.slice(start, start + PART_ROWS)
        scorecard.add(part.labels, model.score(part), part.weights, None)
    return scorecard.brief()


def _loss(intact: dict[str, Any], shuffled: dict[str, Any]) -> dict[str, float | None]:
    def rise(key: str, sign: int = 1) -> float | None:
        return None if None in (intact[key], shuffled[key]) else sign * shuffled[key] - sign * intact[key]

    return {
        "importance": rise("rmse" if intact["logloss"] is None else "logloss"),
        "auc_drop": rise("auc", -1),
    }
