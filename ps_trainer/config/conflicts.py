"""Settings that are valid one by one, but cannot be honoured together."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

from ps_trainer.config.days import parse_pass

if TYPE_CHECKING:
    from ps_trainer.config.job import Config


def find_conflicts(config: "Config") -> list[str]:
    return [*_of_time(config), *_of_stages(config), *_of_strategy(config), *_of_regression(config)]


def _of_time(config: "Config") -> Iterator[str]:
    minutes, partition = config.passes.minutes, config.data.partition_minutes
    if minutes % partition:
        yield (
            f"data.partition_minutes: {partition} does not divide passes.minutes, {minutes}; "
            "a pass is a whole number of partitions, so change one of the two"
        )
    elif config.passes.span.start % partition:
        yield (
            f"passes.days: starts in the middle of a partition of {partition} minutes; "
            "start where a partition does"
        )


def _of_stages(config: "Config") -> Iterator[str]:
    starts = []
    for index, stage in enumerate(config.stages):
        try:
            starts.append((parse_pass(stage.start, config.passes.minutes), stage.start, index))
        except ValueError as error:
            yield f"stages[{index}].start: {error}"
    for (before, earlier, _), (after, later, index) in pairwise(starts):
        if after <= before:
            yield f"stages[{index}].start: {later} is not after {earlier}; list the stages in order"


def _of_strategy(config: "Config") -> Iterator[str]:
    strategy = config.train.strategy
    own_key = {"geo": "train.push_num", "half_async": "train.merge_steps"}.get(strategy)
    if config.train.accumulate > 1 and own_key:
        yield f"train.accumulate: {strategy} gathers several steps by itself; set {own_key} instead"
    ftrl = [name for name, table in config.tables.items() if table.optimizer.name == "ftrl"]
    if strategy == "geo" and ftrl:
        yield (
            f'train.strategy: geo cannot train the table "{ftrl[0]}" with ftrl, which would erase the '
            "workers' differences; choose another embedding.optimizer or another strategy"
        )


def _of_regression(config: "Config") -> Iterator[str]:
    if not config.train.regression:
        return
    needs_classes = {
        "data.negative_rate": config.data.negative_rate < 1,
        "guard.min_auc": config.guard.min_auc is not None,
        "guard.max_auc_drop": config.guard.max_auc_drop is not None,
    }
    for index, stage in enumerate(config.stages):
        needs_classes[f"stages[{index}].negative_rate"] = stage.negative_rate not in (None, 1)
    for key, is_set in needs_classes.items():
        if is_set:
            yield f"{key}: needs labels of two classes, but train.loss is squared; remove it"
    if config.holdout.metric != "rmse" and (config.holdout.keep_best or config.holdout.patience):
        yield f"holdout.metric: {config.holdout.metric} is undefined when train.loss is squared; use rmse"
