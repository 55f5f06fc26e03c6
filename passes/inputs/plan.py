"""Cuts the files of a pass, and the held-out ones, into splits."""

import json
from contextlib import suppress
from typing import NamedTuple

import msgspec

from passes.inputs.partitions import Arrival
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.files import DataFile, list_files
from ps_trainer.data.splits import Split, cut
from ps_trainer.errors import UserError
from ps_trainer.store.record import checksum


class PhasePlan(NamedTuple):
    name: str
    splits: list[Split]
    counts: bool  # whether its rows move the keys' counters, which an earlier phase may have done


class Plan(NamedTuple):
    config: Config  # of the pass's stage
    pass_: Pass
    files: list[DataFile]
    phases: list[PhasePlan]

    @property
    def splits(self) -> list[Split]:
        """Those of the first phase, which gives the metrics."""
        return self.phases[0].splits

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
            paths |= set(arrival.sources.values()).difference(awaited)
        files = [file for file in arrival.files if arrival.sources[file.path] in paths]
        splits = cut(files, config.dataset, seed=seed, max_batches=config.passes.max_batches)
        phases.append(PhasePlan(name, splits, counts=counted.isdisjoint(paths)))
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
    return cut(list_holdout(config), config.dataset)
