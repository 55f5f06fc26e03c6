"""Which checkpoints and dumps stay, and the removal of the others."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from ps_trainer.config.passes import RetentionSettings
from ps_trainer.errors import Failure
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.folders import list_folders
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import read_manifest

log = logging.getLogger("ps_trainer")


def remove_unretained(output: Output, donefile: Donefile, settings: RetentionSettings, lease: Lease) -> None:
    """Removes every snapshot that is not retained. Do not call it while one awaits its commit."""
    # The folders are listed before the lease is checked. However long this process stalls after the check,
    # the list then holds no folder of a later writer.
    folders = list_folders(output)
    donefile.refresh()
    lease.check()
    if not lease.is_fenced:  # The previous writer may yet commit what looks like a leftover.
        return
    kept = with_ancestors(output, donefile, retained(donefile, settings))
    for folder in folders:
        if folder not in kept:
            try:
                output.remove(folder)
            except Failure as error:
                log.warning("%s; trying again after the next commit", error)


def retained(donefile: Donefile, settings: RetentionSettings) -> list[Ref]:
    """The snapshots that the settings keep, without those that these build on."""
    dumps = (dump for dump, _ in groupby(record.dump for record in donefile.newest_first()) if dump)
    return [
        *donefile.last.refs,
        *islice(donefile.checkpoints(), settings.checkpoints),
        *islice(_day_ends(donefile, settings.days), settings.days),
        *islice(dumps, settings.dumps),
    ]


def with_ancestors(output: Output, donefile: Donefile, refs: Iterable[Ref]) -> dict[str, Ref]:
    """Those snapshots and all that they build on, by path."""
    found: dict[str, Ref] = {}
    for newest in refs:
        ref: Ref | None = newest
        while ref and ref.path not in found:
            found[ref.path] = ref
            ref = (donefile.find(ref.parent) or read_manifest(output, ref).parent) if ref.parent else None
    return found


def _day_ends(donefile: Donefile, days: int) -> Iterator[Ref]:
    """The checkpoints that end one of the last `days` whole days of data, newest first."""
    last_day = None
    for ref in donefile.checkpoints():
        if ref.pass_.ends_day and last_day is None:
            last_day = ref.pass_.day_number
        if last_day is not None and ref.pass_.day_number <= last_day - days:
            return
        if ref.pass_.ends_day:
            yield ref
