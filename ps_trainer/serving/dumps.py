"""Follows the dumps that a donefile publishes."""

import os
import threading
from functools import partial

from ps_trainer.clock import Pass
from ps_trainer.errors import DamageError, UserError
from ps_trainer.serving.model import RowsToScore, ServedModel, load_dump
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.output import Output
from ps_trainer.store.pin import pinned_path, served_dump
from ps_trainer.store.snapshot import PUBLISHED_AGAIN, despite_retention, read_chain, read_manifest
from ps_trainer.table.rowmap import Memory
from ps_trainer.table.system.memory import DiskPages, Pages
from ps_trainer.table.system.scratch import Scratch

_PIN_AGAIN = "Pin another dump, or end the pin with `ps-trainer pin OUTPUT --release`"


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
    """Keeps `model` at the pinned or the latest dump, or fixed at the one that `at` names as DAY/PASS.

    With `only_for` the model is fixed too, and may be unable to score any rows but those.
    """

    model: ServedModel
    pass_: Pass

    def __init__(
        self,
        output: Output,
        at: str | None = None,
        memory: Memory = Pages,
        *,
        ignores_pin: bool = False,
        only_for: RowsToScore | None = None,
    ) -> None:
        self._output, self._donefile = output, Donefile(output)
        self._is_fixed, self._ignores_pin, self._only_for = False, ignores_pin, only_for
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
        self._is_fixed = at is not None or only_for is not None

    def refresh(self) -> bool:
        if self._is_fixed:
            return False
        with self._refreshing:
            before = self.ref
            try:
                despite_retention(self._current, self._move_to_current)
            except DamageError as error:
                is_pinned = not self._ignores_pin and pinned_path(self._output)
                raise DamageError(f"{error}. {_PIN_AGAIN if is_pinned else PUBLISHED_AGAIN}") from None
            return self.ref != before

    def _named(self, at: str) -> Ref:
        self._donefile.refresh()
        return self._donefile.named_dump(at)

    def _current(self) -> Ref | None:
        if not self._ignores_pin:
            return served_dump(self._output, self._donefile)
        self._donefile.refresh()
        return self._donefile.last.dump

    def _move_to_current(self, ref: Ref | None) -> None:
        if ref and ref != self.ref:
            self._move_to(ref)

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
        self.model = ServedModel(load_dump(self._output, unseen, onto, self._memory, self._only_for))
        self.ref, self.pass_ = ref, ref.pass_
