"""Cuts the files of a pass, and the held-out ones, into splits."""

import json
from contextlib import suppress
from typing import NamedTuple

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
        """Covers all that decides which rows a position stands for, and which rows have been scored.

        Provisional checkpoints store it, so the same plan must give the same digest in every release.
        """
        config, train, pass_ = self.config, self.config.train, self.pass_
        files = [(file.path, file.size, file.modified) for file in self.files]
        pieces = [part for phase in self.phases for split in phase.splits for part in split.parts]
        splits = [(s.path, s.start, s.stop, s.file_size, s.modified, s.max_batches) for s in pieces]
        ignored = {"storage_options", "max_bad_rows", "on_missing", "overdue_minutes", "late_hours"}
        reading = config.data.model_dump(mode="json", exclude=ignored), config.seed, train.batch_size
        scoring = train.score, train.regression, config.passes.save_predictions
        parts: list[object] = [(pass_.start, pass_.end, pass_.minutes), files, splits, reading, scoring]
        parts += ["whole groups"] * config.ranks_within_groups
        parts += [(phase.name, len(phase.splits), phase.counts) for phase in self.phases if phase.name]
        return checksum(json.dumps(parts).encode())


def plan_pass(config: Config, pass_: Pass, arrival: Arrival) -> Plan:
    seed, awaited = hash((config.seed, pass_.start)) % 2**63, config.awaited.path
    phases, counted = [], set[str]()
    for name, own in config.phases.items():
        paths = set(own.data.path)
        if own.data.path == config.data.path:  # it also takes late files from the paths of earlier stages
            paths |= set(arrival.sources.values()).difference(awaited)
        files = [file for file in arrival.files if arrival.sources[file.path] in paths]
        splits = cut(files, config.data, seed=seed, max_batches=config.passes.max_batches)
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
    return cut(list_holdout(config), config.data)
