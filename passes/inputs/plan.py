"""Cuts the files of a pass, and the held-out ones, into splits."""

import json
from contextlib import suppress
from typing import NamedTuple

import msgspec

from passes.inputs.partitions import Arrival
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.config.conflicts import lies_within
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.data.planning import training_splits
from ps_trainer.data.scatter import with_whole_groups
from ps_trainer.data.splits import Split, cut_final, sample
from ps_trainer.errors import UserError
from ps_trainer.store.record import checksum


class PhasePlan(NamedTuple):
    name: str
    splits: list[Split]
    counts: bool  # whether its rows move the keys' counters, which an earlier phase may have done
    sample: list[Split]  # what is scored before the pass is trained; none if an earlier phase has these rows

    @property
    def sampled_share(self) -> float:
        whole = sum(split.size for split in self.splits)
        return min(sum(split.size * split.share for split in self.sample) / whole, 1) if whole else 1


class Plan(NamedTuple):
    config: Config  # of the pass's stage
    pass_: Pass
    files: list[DataFile]
    phases: list[PhasePlan]

    @property
    def splits(self) -> list[Split]:
        """Those of the first phase, which gives the metrics."""
        return self.phases[0].splits

    @property
    def scores_first(self) -> bool:
        """Whether every row of the first phase is scored before the pass, in place of a sample."""
        score = self.config.train.score
        return score == "pass" or (score == "served" and self.config.passes.save_predictions)

    def digest(self) -> str:
        """Covers all that decides which rows a position stands for, and which rows have been scored."""
        config = self.config
        reading = (
            config.dataset.replace(storage_options={}, max_bad_rows=0.0),
            config.seed,
            config.train.batch_size,
        )
        scoring = config.train.score, config.passes.save_predictions
        parts = msgspec.to_builtins([self.pass_, self.files, self.phases, reading, scoring])
        return checksum(json.dumps(parts).encode())


def plan_pass(config: Config, pass_: Pass, arrival: Arrival) -> Plan:
    seed, awaited = hash((config.seed, pass_.start)) % 2**63, config.awaited.path
    phases, counted = [], set[str]()
    for name, own in config.phases.items():
        paths = set(own.data.path)
        if own.data.path == config.data.path:  # it also takes late files from the paths of earlier stages
            paths |= set().union(*arrival.sources.values()).difference(awaited)
        files = [file for file in arrival.files if arrival.sources[file.path] & paths]
        splits = training_splits(files, config.dataset, seed, config.passes.max_batches)
        if config.ranks_within_groups:
            splits = with_whole_groups(splits, files, config.dataset, config.passes.max_batches)
        counts = not any(lies_within(path, earlier) for path in paths for earlier in counted)
        phases.append(PhasePlan(name, splits, counts, sample(files, config.dataset, seed) if counts else []))
        counted |= paths
    return Plan(config, pass_, arrival.files, phases)


def list_holdout(config: Config) -> list[DataFile]:
    if config.holdout.path is None:
        return []
    with suppress(FileNotFoundError):
        if files := [file for file in list_files(config.holdout.path, config.data) if file.size]:
            return files
    raise UserError("holdout.path holds no data; name a file or a folder of labelled rows")


def cut_holdout(config: Config) -> list[Split]:
    return cut_final(list_holdout(config), config.dataset)
