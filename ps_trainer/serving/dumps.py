"""Follows the dumps that a donefile publishes."""

import os
import threading
from functools import partial

from ps_trainer.clock import Pass
from ps_trainer.errors import DamageError, UserError
from ps_trainer.serving.model import ServedModel, load_dump
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.folders import find_retained
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import PUBLISHED_AGAIN, despite_retention, read_chain, read_manifest
from ps_trainer.table.rowmap import Memory
from ps_trainer.table.system.memory import DiskPages, Pages
from ps_trainer.table.system.scratch import Scratch


class NoDumpError(UserError):
    """The output holds no dump, or none yet."""


def memory_at(spill_path: str | os.PathLike[str] | None, setting: str, otherwise: Memory = Pages) -> Memory:
    """With a folder, the tables lie in files there, and so may be larger than the memory."""
    if spill_path is None:
        return otherwise
    scratch = Scratch(os.path.abspath(spill_path), setting)
    scratch.check()
    return partial(DiskPages, scratch=scratch)


class DumpFollower:
    """Keeps `model` at the latest dump, or fixed at the one that `at` names as DAY/PASS."""

    model: ServedModel
    pass_: Pass

    def __init__(self, output: Output, at: str | None = None, memory: Memory = Pages) -> None:
        self._output, self._donefile, self._pinned = output, Donefile(output), at is not None
        self._memory, self._refreshing = memory, threading.Lock()
        self.ref: Ref | None = None
        if self._donefile.last.dump is None:
            raise NoDumpError(
                f"{output.url} holds no published model; give the output folder of a job that has "
                "committed a dump"
            )
        if at is None:
            self.refresh()
        else:
            despite_retention(partial(self._named, at), self._move_to)

    def refresh(self) -> bool:
        if self._pinned:
            return False
        with self._refreshing:
            before = self.ref
            despite_retention(self._latest, self._move_to_latest)
            return self.ref != before

    def _named(self, at: str) -> Ref:
        self._donefile.refresh()
        dumps = (record.dump for record in self._donefile.newest_first() if record.dump)
        return find_retained(self._output, dumps, at, "dump")

    def _latest(self) -> Ref | None:
        self._donefile.refresh()
        return self._donefile.last.dump

    def _move_to_latest(self, ref: Ref | None) -> None:
        try:
            if ref and ref != self.ref:
                self._move_to(ref)
        except DamageError as error:
            raise DamageError(f"{error}. {PUBLISHED_AGAIN}") from None

    def _move_to(self, ref: Ref) -> None:
        """Applies the deltas up to `ref`, or loads it from its base if they do not lead on from the model.

        Each manifest names its parent with its digest, so no delta can be lost or swapped unnoticed.
        """
        unseen = [read_manifest(self._output, ref)]
        while (parent := unseen[0].parent) and parent != self.ref:
            unseen.insert(0, read_manifest(self._output, parent))
        onto = self.model.dump if parent else None
        if onto and onto.manifest.spec != unseen[-1].spec:
            onto, unseen = None, read_chain(self._output, ref)
        self.model = ServedModel(load_dump(self._output, unseen, onto, self._memory))
        self.ref, self.pass_ = ref, ref.pass_
