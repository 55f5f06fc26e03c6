"""How a pass's files become splits and pushes."""

import json
from typing import NamedTuple

from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.data.splits import Split, cut
from ps_trainer.errors import UserError
from ps_trainer.store.record import checksum

_HALF_ASYNC_MERGED = 4
_MOST_MERGED = 6  # more gain no speed, and cost AUC
_BYTES_PER_MERGE = 64 << 20


class Plan(NamedTuple):
    config: Config  # of the pass's stage
    pass_: Pass
    files: list[DataFile]
    splits: list[Split]

    def batches_per_push(self) -> int:
        """A call costs about as much as a small net's step. But a small pass needs all its updates."""
        train = self.config.train
        match train.strategy:
            case "geo":
                return train.push_num
            case "half_async":
                return train.merge_steps or _HALF_ASYNC_MERGED
            case "async" if train.merge_steps or train.accumulate > 1:
                return (train.merge_steps or 1) * train.accumulate
            case "async":
                size = sum(split.size for split in self.splits)
                return max(1, min(_MOST_MERGED, size // _BYTES_PER_MERGE))
            case "sync":
                return train.accumulate

    def pin(self) -> str:
        """A digest of all that decides which rows a position stands for, and which have been scored."""
        config, train = self.config, self.config.train
        ignored = {"storage_options", "max_bad_rows", "on_missing", "overdue_minutes"}
        reading = config.data.model_dump(mode="json", exclude=ignored), config.seed, train.batch_size
        scoring = train.score, train.regression, config.passes.save_predictions
        return checksum(json.dumps([self.pass_, self.files, self.splits, reading, scoring]).encode())


def plan_pass(config: Config, pass_: Pass, files: list[DataFile]) -> Plan:
    seed = hash((config.seed, pass_.start)) % 2**63
    return Plan(
        config, pass_, files, cut(files, config.data, seed=seed, max_batches=config.passes.max_batches)
    )


def cut_holdout(config: Config) -> list[Split]:
    if config.holdout.path is None:
        return []
    try:
        splits = cut(list_files(config.holdout.path, config.data), config.data)
    except FileNotFoundError:
        splits = []
    if not splits:
        raise UserError("holdout.path holds no data; name a file or a folder of labelled rows")
    return splits
