"""Which checkpoints and dumps stay, and the removal of the others."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice

from ps_trainer.config.passes import RETAINED, RETAINED_MINUTES, RetentionSettings
from ps_trainer.errors import Failure
from ps_trainer.outages import single_attempt
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.folders import list_folders
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.pin import pinned_dump
from ps_trainer.store.snapshot import read_manifest

log = logging.getLogger("ps_trainer")


def remove_unretained(
    output: Output,
    donefile: Donefile,
    settings: RetentionSettings,
    lease: Lease,
    damaged: frozenset[str] = frozenset(),
) -> None:
    """Removes every snapshot that is not retained. Do not call it while one awaits its commit.

    A snapshot that is `damaged`, or builds on one that is, stays only while the last record names it.
    """
    # The folders are listed before the lease is checked. However long this process stalls after the check,
    # the list then holds no folder of a later writer.
    folders = list_folders(output)
    donefile.refresh()
    lease.check()
    if not lease.is_fenced:  # The previous writer may yet commit what looks like a leftover.
        return

    def is_whole(ref: Ref) -> bool:
        return not damaged or damaged.isdisjoint(with_ancestors(output, donefile, [ref]))

    whole = filter(is_whole, retained(output, donefile, settings, folders, is_whole))
    kept = with_ancestors(output, donefile, [*donefile.last.refs, *whole])
    for folder in reversed(folders):  # Newest first, so that no snapshot outlives its parent.
        if folder not in kept and not _is_pinned(output, donefile, folder):
            try:
                with single_attempt():
                    output.remove(folder)
            except Failure as error:
                log.warning("%s; trying again after the next commit", error)


def retained(
    output: Output,
    donefile: Donefile,
    settings: RetentionSettings,
    folders: list[str],
    is_whole: Callable[[Ref], bool] = bool,
) -> list[Ref]:
    """The snapshots that the settings keep, not counting their parents."""
    dumps = (dump for dump, _ in groupby(record.dump for record in donefile.newest_first()) if dump)
    independent = filter(is_whole, _earlier_chains(output, donefile, folders))
    return [
        *donefile.last.refs,
        *islice(independent, settings.checkpoints != 1),
        *_newest(donefile.checkpoints(), settings.checkpoints),
        *donefile.day_ends(settings.days),
        *_newest(dumps, settings.dumps),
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


def _is_pinned(output: Output, donefile: Donefile, folder: str) -> bool:
    """The pin is read just before each removal, since a user may set it at any moment."""
    pinned = pinned_dump(output, donefile) if folder.startswith("inference/") else None
    return pinned is not None and folder in with_ancestors(output, donefile, [pinned])


def _earlier_chains(output: Output, donefile: Donefile, folders: list[str]) -> Iterator[Ref]:
    """The checkpoints in these folders that share no file with the newest, newest first."""
    chain = with_ancestors(output, donefile, islice(donefile.checkpoints(), 1))
    others = {folder for folder in folders if folder.startswith("checkpoints/")} - chain.keys()
    first_day = min(others, default="")[: len("checkpoints/YYYYMMDD")]
    for ref in donefile.checkpoints():
        if not others or f"checkpoints/{ref.pass_.day}" < first_day:
            return
        if ref.path in others:
            yield ref


def _newest(newest_first: Iterable[Ref], count: int | None) -> Iterator[Ref]:
    """So many snapshots. Without a count, a few of them, or those of the last hours if these are more."""
    if count:
        yield from islice(newest_first, count)
        return
    latest = None
    for number, ref in enumerate(newest_first):
        latest = latest or ref.pass_.end
        if number >= RETAINED and not latest - RETAINED_MINUTES < ref.pass_.end <= latest:
            return
        yield ref
