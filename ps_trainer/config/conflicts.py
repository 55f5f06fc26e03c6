"""Settings that are valid one by one, but cannot be honoured together."""

from collections.abc import Iterator
from itertools import pairwise

from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import parse_pass
from ps_trainer.config.embedding import TableSettings
from ps_trainer.config.passes import GuardSettings, HoldoutSettings, PassSettings
from ps_trainer.config.training import Stage, TrainSettings
from ps_trainer.strategies import STRATEGIES


def of_time(passes: PassSettings, data: DataSettings) -> Iterator[str]:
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


def of_stages(stages: tuple[Stage, ...], passes: PassSettings) -> Iterator[str]:
    starts = []
    for index, stage in enumerate(stages):
        try:
            starts.append((parse_pass(stage.start, passes.minutes), stage.start, index))
        except ValueError as error:
            yield f"stages[{index}].start: {error}"
    for (before, earlier, _), (after, later, index) in pairwise(starts):
        if after <= before:
            yield f"stages[{index}].start: {later} is not after {earlier}; list the stages in order"


def of_strategy(train: TrainSettings, tables: dict[str, TableSettings]) -> Iterator[str]:
    chosen, strategy = train.strategy, STRATEGIES[train.strategy]
    if train.accumulate > 1 and strategy.merges_by:
        yield f"train.accumulate: {chosen} gathers several steps by itself; set {strategy.merges_by} instead"
    ftrl = [name for name, table in tables.items() if table.optimizer.name == "ftrl"]
    if strategy.pushes_differences and ftrl:
        yield (
            f'train.strategy: {chosen} cannot train the table "{ftrl[0]}" with ftrl, which would erase the '
            "workers' differences; choose another embedding.optimizer or another strategy"
        )


def of_regression(
    data: DataSettings, stages: tuple[Stage, ...], guard: GuardSettings, holdout: HoldoutSettings
) -> Iterator[str]:
    needs_classes = {
        "data.negative_rate": data.negative_rate < 1,
        "guard.min_auc": guard.min_auc is not None,
        "guard.max_auc_drop": guard.max_auc_drop is not None,
    }
    for index, stage in enumerate(stages):
        needs_classes[f"stages[{index}].negative_rate"] = stage.negative_rate not in (None, 1)
    for key, is_set in needs_classes.items():
        if is_set:
            yield f"{key}: needs labels of two classes, but train.loss is squared; remove it"
    if holdout.metric != "rmse" and (holdout.keep_best or holdout.patience):
        yield f"holdout.metric: {holdout.metric} is undefined when train.loss is squared; use rmse"
