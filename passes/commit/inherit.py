"""Fills in the settings that a config leaves open with those that the output was started with."""

from collections.abc import Iterator
from contextlib import suppress

from ps_trainer.config import Config
from ps_trainer.errors import DamageError
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import read_manifest, read_warm_start


def inherit(config: Config, output: Output, donefile: Donefile) -> Config:
    for ref in _snapshots(donefile):
        with suppress(DamageError):  # the restore meets the same damage, and reports it
            return config.choosing(Config.model_validate(read_manifest(output, ref).config).choices)
    if config.warm_start:
        source = Config.model_validate(
            read_warm_start(config.warm_start, config.storage_options, read_manifest).config
        )
        if any(source.regressions):  # its weights give scores in its own units
            return config.choosing(config.choices._replace(scale_labels=source.choices.scale_labels))
    return config.choosing(config.choices)


def _snapshots(donefile: Donefile) -> Iterator[Ref]:
    yield from filter(None, [donefile.last.provisional])
    yield from donefile.checkpoints()
    yield from filter(None, [donefile.last.dump])
