"""Follows the dumps that a donefile publishes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ps_trainer.clock import Pass
from ps_trainer.errors import DamageError, UserError
from ps_trainer.serving.model import ServedModel
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import read_chain, read_manifest
from ps_trainer.store.targets import find_retained


class DumpFollower:
    """Keeps `model` at the latest dump, or fixed at the one that `at` names as DAY/PASS."""

    model: ServedModel

    def __init__(self, output: Output, at: str | None = None) -> None:
        self._output, self._donefile = output, Donefile(output)
        self._refreshing = threading.Lock()
        self._pinned: Ref | None = None
        self._ref: Ref | None = None
        if self._donefile.last.dump is None:
            raise UserError(
                f"{output.url} holds no published model; give the output folder of a job that has "
                "committed a dump"
            )
        if at is not None:
            dumps = (record.dump for record in self._donefile.newest_first() if record.dump)
            self._pinned = find_retained(output, dumps, at, "dump")
        self._catch_up()

    @property
    def pass_(self) -> Pass:
        assert self._ref
        return self._ref.pass_

    def refresh(self) -> bool:
        if self._pinned:
            return False
        with self._refreshing:
            self._donefile.refresh()
            return self._catch_up()

    @contextmanager
    def holding_still(self) -> Iterator[ServedModel]:
        """Gives the model, and makes refreshes wait until the block ends."""
        with self._refreshing:
            yield self.model

    def _wanted(self) -> Ref | None:
        return self._pinned or self._donefile.last.dump

    def _catch_up(self) -> bool:
        while (ref := self._wanted()) and ref != self._ref:
            try:
                self._move_to(ref)
                return True
            except DamageError:
                self._donefile.refresh()  # Retention may have removed it meanwhile, for a newer one.
                if self._wanted() == ref:
                    raise
        return False

    def _move_to(self, ref: Ref) -> None:
        """Applies the deltas up to `ref`, or loads it from its base if they do not lead on from the model.

        Each manifest names its parent with its digest, so no delta can be lost or swapped unnoticed.
        """
        unseen = [read_manifest(self._output, ref)]
        while (parent := unseen[0].parent) and parent != self._ref:
            unseen.insert(0, read_manifest(self._output, parent))
        if parent is None:
            self.model = ServedModel(self._output, unseen)
        elif self.model.fits(unseen[-1]):
            self.model.advance(unseen)
        else:
            self.model = ServedModel(self._output, read_chain(self._output, ref))
        self._ref = ref
