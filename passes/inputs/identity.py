"""Refuses a config whose data is not that on which its output was trained.

Data may move, and old partitions may be deleted, so a path alone says little. A checkpoint therefore holds
fingerprints of a few of the latest files, and these are looked for where the config says that they are.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from passes.inputs.trained import TrainedPartition, TrainedPartitions, name_within, newest_fingerprinted
from ps_trainer.config import Config
from ps_trainer.config.data import DataSettings
from ps_trainer.config.days import parse_days
from ps_trainer.data.arrival.lookups import first_bytes, kind_of, list_if_there
from ps_trainer.data.arrival.template import Template, templates_of
from ps_trainer.data.files import DataFile
from ps_trainer.data.partition.folder import LAYOUT
from ps_trainer.errors import DamageError, UserError
from ps_trainer.storage import redact
from ps_trainer.store.output import Output
from ps_trainer.store.record import Record, checksum
from ps_trainer.store.snapshot import Manifest, read_manifest

_FINGERPRINT_BYTES = 64 << 10


class Evidence(NamedTuple):
    """What is known when none of the fingerprinted files is where the config says."""

    same_paths: bool  # the config still names the places that were trained
    other_files: bool  # the config's places for those partitions hold other files
    cut_anew: bool  # `partition`, which never changes a file, has written other ones under the same names
    nothing_to_train: bool  # `passes.days` ends at the checkpoint or before it
    days_before: bool  # it ends before the days that were trained
    days_after: bool  # it starts after them

    @property
    def is_other_data(self) -> bool:
        if self.same_paths:  # a job that goes on may have had its history compacted or rewritten
            return self.days_before or self.cut_anew or (self.other_files and self.nothing_to_train)
        return self.other_files or self.nothing_to_train or self.days_after


def fingerprint(path: str, file: DataFile, data: DataSettings) -> tuple[str, str] | None:
    start = first_bytes(file, _FINGERPRINT_BYTES, data)
    return None if start is None else (name_within(path, file), checksum(start))


def refuse_other_data(config: Config, output: Output, record: Record) -> None:
    with suppress(DamageError):  # the restore reports damage, and goes back to an earlier checkpoint
        if record.checkpoint:
            _compare(config, output, read_manifest(output, record.checkpoint))


def _compare(config: Config, output: Output, checkpoint: Manifest) -> None:
    trained = msgspec.convert(checkpoint.state["partitions"], TrainedPartitions)
    if not (newest := newest_fingerprinted(trained)):
        return
    templates, same_paths, other_files, same_names = templates_of(config), False, False, False
    for shown in reversed(newest):
        partition = trained[shown]
        same = [path for each in templates if redact(path := each.name(partition.start)) == shown]
        own = [Template(each).name(partition.start) for each in config.at(partition.pass_).awaited.path]
        same_paths |= bool(same)
        for path in same or own:
            files = list_if_there(path, config.data)
            if any(_is_fingerprinted(path, file, partition, config.data) for file in files):
                return
            other_files |= bool(files)
            same_names |= any(name_within(path, file) in partition.sizes for file in files)
    cut_anew = same_names and any(kind_of(f"{each.root}/{LAYOUT}", config.data) for each in templates)
    (first, last), until = config.passes.span, checkpoint.pass_.end
    began = parse_days(checkpoint.settings["passes"]["days"]).start
    ends_by = [last is not None and last <= minute for minute in (until, began)]
    if Evidence(same_paths, other_files, cut_anew, ends_by[0], ends_by[1], first >= until).is_other_data:
        raise UserError(
            f"output: {output.url} was trained on other data: pass {trained[newest[-1]].pass_} read "
            f"{newest[-1]}, and data.path does not hold those files. Give this data an output of its own, "
            "with warm_start if it is to begin from that model. To go on from another path, keep the old "
            "data.path and name the new one in `stages`"
        )


def _is_fingerprinted(path: str, file: DataFile, partition: TrainedPartition, data: DataSettings) -> bool:
    """A file that has only been renamed still counts."""
    assert partition.fingerprint
    name, expected = partition.fingerprint
    found = fingerprint(path, file, data) if file.size == partition.sizes[name] else None
    return found is not None and found[1] == expected
