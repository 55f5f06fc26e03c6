"""Settings of different sections that do not fit together. Each function yields a message for each."""

import posixpath
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise, permutations

from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import parse_pass
from ps_trainer.config.embedding import LEAST_HALF_LIFE, EmbeddingSettings, TableSettings
from ps_trainer.config.pairs import faults_of
from ps_trainer.config.passes import GuardSettings, HoldoutSettings, PassSettings
from ps_trainer.config.training import Stage, TrainSettings
from ps_trainer.spec import Dataset
from ps_trainer.storage import redact
from ps_trainer.strategies import STRATEGIES


def of_time(passes: PassSettings, data: DataSettings, stages: Sequence[Stage]) -> Iterator[str]:
    minutes, partition = passes.minutes, data.partition_minutes
    if minutes % partition:
        yield (
            f"data.partition_minutes: {partition} does not divide passes.minutes, {minutes}; "
            "a pass is a whole number of partitions, so change one of the two"
        )
    elif passes.span.start % partition:
        yield (
            f"passes.days: starts in the middle of a partition of {partition} minutes; "
            "start where a partition does"
        )
    elif (passes.span.end or 0) % partition:
        yield f"passes.days: ends in the middle of a partition of {partition} minutes; end where one does"
    starts = []
    for index, stage in enumerate(stages):
        try:
            starts.append((parse_pass(stage.start, minutes), stage.start, index))
        except ValueError as error:
            yield f"stages[{index}].start: {error}"
    for (before, earlier, _), (after, later, index) in pairwise(starts):
        if after <= before:
            yield f"stages[{index}].start: {later} is not after {earlier}; list the stages in order"


def of_training(train: TrainSettings, tables: dict[str, TableSettings]) -> Iterator[str]:
    name, strategy = train.strategy, STRATEGIES[train.strategy]
    if train.accumulate > 1 and (instead := strategy.merges_by):
        yield f"train.accumulate: {name} gathers several steps by itself; set {instead} instead"
    ftrl = [table for table, settings in tables.items() if settings.optimizer.name == "ftrl"]
    if strategy.pushes_differences and ftrl:
        yield (
            f'train.strategy: {name} cannot train the table "{ftrl[0]}" with ftrl, which would erase the '
            "workers' differences; choose another embedding.optimizer or another strategy"
        )
    if train.sync_batch_norm and not strategy.all_reduces:
        yield f"train.sync_batch_norm: needs train.strategy collective, and it is {name}; change either"
    if train.sync_batch_norm and train.precision == "fp16":
        yield "train.sync_batch_norm: would hang when fp16 repeats a batch; use train.precision bf16"


def lies_within(inner: str, outer: str) -> bool:
    """Whether the partitions of the template `outer` hold all the files of those of `inner`."""
    moment = datetime(2001, 2, 3, 4, 5)
    inner, outer = (posixpath.normpath(moment.strftime(each)) + "/" for each in (inner, outer))
    below = inner.removeprefix(outer).split("/")
    return inner.startswith(outer) and not any(name.startswith((".", "_", "#")) for name in below)


def of_phases(train: TrainSettings, data: DataSettings, stages: Sequence[Stage]) -> Iterator[str]:
    names = [phase.name for phase in train.phases]
    if twice := [name for name in names if names.count(name) > 1]:
        yield f'train.phases: two are named "{twice[0]}"; give each a name of its own'
    for paths in filter(None, (data.path, *(each.path for each in (*stages, *train.phases)))):
        for inner, outer in permutations(paths, 2):
            if lies_within(inner, outer) and not lies_within(outer, inner):
                yield f"data.path: {redact(inner)} lies within {redact(outer)}; remove the inner one"
    for usual in filter(None, (data.path, *(stage.path for stage in stages))):
        earlier: set[str] = set()
        for phase in train.phases:
            own = set(phase.path or usual)
            new = {path for path in own if not any(lies_within(path, each) for each in earlier)}
            holds_earlier = any(lies_within(each, path) for path in new for each in earlier)
            if new and (new != own or holds_earlier):
                yield (
                    f"train.phases[{phase.name}].path: mixes rows that an earlier phase has counted "
                    "with new ones; train the new paths in a phase of their own"
                )
                return
            earlier |= own


def of_labels(
    data: Dataset,
    ranks_within_groups: bool,
    stages: Sequence[Stage],
    guard: GuardSettings,
    holdout: HoldoutSettings,
) -> Iterator[str]:
    names, regressions = data.label_names, data.regressions
    is_number = dict(zip(names, regressions, strict=True))
    if ranks_within_groups and not data.group:
        yield "data.group: pairwise and softmax rank within it; set it to a column, such as the request"
    for label in data.labels:
        if label.given and is_number[label.given]:
            yield f'data.label[{label.name}].given: "{label.given}" is a number; name a label of 0 and 1'
    if guard.label is not None and guard.label not in names:
        yield f'guard.label: "{guard.label}" is not in data.label; choose from {", ".join(names)}'
    watches_number, all_numbers = is_number.get(guard.label or names[0]), all(regressions)
    needs_classes = {
        "data.negative_rate": all_numbers and data.negative_rate < 1,
        "guard.min_auc": watches_number and guard.min_auc is not None,
        "guard.max_auc_drop": watches_number and guard.max_auc_drop is not None,
    }
    for index, stage in enumerate(stages):
        needs_classes[f"stages[{index}].negative_rate"] = all_numbers and (stage.negative_rate or 1) < 1
    for key in filter(needs_classes.get, needs_classes):
        yield f"{key}: needs labels of two classes, but the loss is squared; remove it"
    if regressions[0] and holdout.metric != "rmse" and (holdout.keep_best or holdout.patience):
        yield f"holdout.metric: {holdout.metric} is undefined when the loss is squared; use rmse"


def of_stats(embedding: EmbeddingSettings, minutes: int, data: Dataset) -> Iterator[str]:
    half_lives = embedding.half_lives(minutes)
    if half_lives and half_lives[0] < LEAST_HALF_LIFE:
        yield (
            f"embedding.stats: {half_lives[0] * minutes:g} minutes is less than a tenth of a pass, and "
            "counts only change between passes; make it longer, or lower passes.minutes"
        )
    yield from faults_of(embedding.pairs or (), data.sparse)


def of_sizes(
    data: DataSettings, embedding: EmbeddingSettings, tables: dict[str, TableSettings], servers: int
) -> Iterator[str]:
    if data.split_mb < 0.0001:
        yield f"data.split_mb: {data.split_mb:g} is less than a row; write 0.0001 or more"
    memory, sketch = embedding.memory_mb, embedding.admission_mb / servers
    if memory and sketch > memory / 4 and any(each.admit_after > 1 for each in tables.values()):
        yield (
            f"embedding.admission_mb: takes {sketch:g} MB on each server, more than a quarter of "
            f"embedding.memory_mb, {memory}; lower the one or raise the other"
        )
