"""The one place where a job commits. A save takes three steps: capture, write, and commit.

Only the capture holds up training: a thread takes the other two steps, for one save at a time. Whatever needs
the donefile or the history first waits for that thread.

Nothing that is written counts until the donefile's record names it. So a crash at any point before that
leaves only files that nobody refers to, which the retention removes after the next commit.
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from passes.commit import records
from passes.commit.checker import Checker
from passes.commit.dense_net import Arrays, DenseNet
from passes.commit.restore import Restored
from passes.commit.stored_state import write_state
from passes.execution.cluster import Cluster
from passes.schedule import Due
from passes.state import TrainerState
from ps_trainer import progress
from ps_trainer.background import in_background
from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History, Summary
from ps_trainer.store.lease import Lease
from ps_trainer.store.models import ModelFiles, model_fingerprint, write_model
from ps_trainer.store.output import Output
from ps_trainer.store.record import Record, Ref, checksum
from ps_trainer.store.retention import remove_unretained, with_ancestors
from ps_trainer.store.snapshot import Manifest, fresh_folder, write_arrays, write_manifest
from ps_trainer.wire.messages import GetDense, Save, Saved, WriteSaves


class Snapshot(NamedTuple):
    """A checkpoint or a dump that is yet to be written. Its keys stay on the servers until then."""

    folder: str
    pass_: Pass
    parent: Ref | None  # the snapshot that it holds the changes to; None if it holds everything
    model: ModelFiles | None  # if it has no parent
    arrays: dict[str, Arrays]  # by the role of their file
    state: dict[str, Any]


class Capture(NamedTuple):
    dump: Snapshot | None
    checkpoint: Snapshot | None
    state: TrainerState
    best: bool  # whether the checkpoint is the best so far on held-out data
    await_keys: Callable[[], list[list[Saved]]]  # gives the files by server, the dump's first


class Written(NamedTuple):
    dump: Ref | None
    checkpoint: Ref | None


class Committer:
    def __init__(
        self,
        config: Config,
        output: Output,
        lease: Lease,
        donefile: Donefile,
        cluster: Cluster,
        net: DenseNet,
        on_failure: Callable[[Failure], None],
    ) -> None:
        """`on_failure` is called by the thread whose save has failed, so that training can stop at once."""
        self.history = History(output)
        self._config, self.output, self._lease, self.donefile = config, output, lease, donefile
        self._cluster, self._net, self._on_failure = cluster, net, on_failure
        # What the servers' lists of changed keys are relative to: the latest checkpoint with the number of
        # keys in each link of its chain, and the latest dump.
        self._checkpoint: Ref | None = None
        self._chain_keys: list[int] = []
        self._dump: Ref | None = None
        self.checker = Checker(output)
        self.last = donefile.last
        """The last record. Until `finish` returns, a save may be about to replace it."""
        self._saving: Future[None] | None = None

    def finish(self, seconds: float | None = None) -> bool:
        """Waits for the save that is under way. False if it takes longer than that.

        If it has failed, every call raises its error, until the servers are restored.
        """
        if saving := self._saving:
            with progress.waiting():
                if wait([saving], seconds).not_done:
                    return False
            saving.result()
        return True

    def start_from(self, restored: Restored) -> None:
        """The first dump after a restore is a base, since serving may hold other weights than the servers."""
        extendable = restored.chain and restored.chain[-1].state["layout"] == self._layout
        self._checkpoint, self._dump = restored.checkpoint if extendable else None, None
        self._chain_keys = [_count_keys(manifest) for manifest in restored.chain]
        self._saving = None
        self._watch()

    def damaged(self) -> Due:
        """Whether the latest checkpoint and the latest dump are known to be damaged."""
        if not self.checker.has_damage:
            return Due(checkpoint=False, dump=False)
        self.finish()
        return Due(
            self._is_damaged(self.last.provisional or self.last.checkpoint), self._is_damaged(self.last.dump)
        )

    def save_again(self, pass_: Pass, state: TrainerState, due: Due) -> None:
        """Replaces damaged snapshots by the weights as they are after this pass."""
        written, last = self._write(self.capture(pass_, state, due)), self.last
        record = replace(
            records.after_passes(last, state, self._config), kind="pass", reason="damage was repaired"
        )
        if written.dump:
            record = records.with_dump(record, written.dump, time.time())
        if written.checkpoint:
            is_best = last.best is not None and last.best.pass_ == pass_
            record = records.with_checkpoint(record, written.checkpoint, is_best)
        self._append(record)

    def capture(self, pass_: Pass, state: TrainerState, due: Due, best: bool = False) -> Capture:
        """Takes the model and the state as they are now, and has the servers begin to write their keys."""
        self.finish()
        dump = checkpoint = None
        weights, optimizer = self._net.to_arrays(self._cluster.ask_holders(GetDense()))
        if due.dump:
            for_serving = {"baseline": state.baseline.to_json()}
            dump = self._snapshot(
                "inference", pass_, self._dump_parent(pass_), {"dense": weights}, for_serving
            )
        if due.checkpoint:
            stored, tallies = write_state(state)
            arrays = {"dense": weights | optimizer, "tallies": tallies}
            stored["layout"] = self._layout
            checkpoint = self._snapshot("checkpoints", pass_, self._checkpoint_parent(), arrays, stored)
        return Capture(dump, checkpoint, replace(state), best, self._cluster.start_on_servers(WriteSaves()))

    def commit(
        self, capture: Capture, summary: Summary | None = None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Has a thread write the capture, append the summary and the record, and call `then`."""

        def save() -> None:
            try:
                began = time.perf_counter()
                written = self._write(capture)
                if summary:
                    summary.update(write_seconds=time.perf_counter() - began, finished_at=time.time())
                    self.history.append(summary)
                self._append(self._record_of(capture, written))
                then()
            except Failure as error:
                self._on_failure(error)
                raise

        self._saving = in_background("committer", save)

    def save_checkpoint(self, pass_: Pass, state: TrainerState) -> None:
        self.commit(self.capture(pass_, state, Due(checkpoint=True, dump=False)))

    def go_back(self, checkpoint: Ref | None, reason: str) -> None:
        """Gives up all that was trained after that checkpoint. What was published stays."""
        self._append(records.going_back(self.last, checkpoint, reason))

    def roll_back(self, restored: Restored, bad: Pass, reason: str) -> None:
        """Leaves a pass out. If serving is ahead of the restored weights, they are published in its place."""
        record, checkpoint = self.last, restored.checkpoint
        ahead = checkpoint and record.dump and record.dump.pass_.end > checkpoint.pass_.end
        if checkpoint and ahead and restored.state.guard.may_publish:
            written = self._write(
                self.capture(checkpoint.pass_, restored.state, Due(checkpoint=False, dump=True))
            )
            assert written.dump
            record = records.with_dump(record, written.dump, time.time())
        self._append(records.leaving_out(record, checkpoint, bad, reason, self._config.guard.lr_factor))

    def _snapshot(
        self,
        kind: Literal["checkpoints", "inference"],
        pass_: Pass,
        parent: Ref | None,
        arrays: dict[str, Arrays],
        state: dict[str, Any],
    ) -> Snapshot:
        folder = fresh_folder(kind, pass_)
        self._cluster.ask_servers(Save(kind, folder, full=not parent))
        return Snapshot(folder, pass_, parent, None if parent else self._net.files, arrays, state)

    def _write(self, capture: Capture) -> Written:
        dump = checkpoint = None
        shares = capture.await_keys()
        if capture.dump:
            dump, _ = self._write_snapshot(capture.dump, [each[0] for each in shares])
            self._dump = dump
        if capture.checkpoint:
            checkpoint, keys = self._write_snapshot(capture.checkpoint, [each[-1] for each in shares])
            self._checkpoint = checkpoint
            self._chain_keys = [*self._chain_keys, keys] if checkpoint.parent else [keys]
        return Written(dump, checkpoint)

    def _record_of(self, capture: Capture, written: Written) -> Record:
        record = records.after_passes(self.last, capture.state, self._config)
        if written.dump:
            record = records.with_dump(record, written.dump, time.time())
        if written.checkpoint and capture.state.progress:
            return records.with_provisional(record, written.checkpoint)
        if written.checkpoint:
            return records.with_checkpoint(record, written.checkpoint, capture.best)
        return record

    def _append(self, record: Record) -> None:
        self.history.sync()  # so that every pass that the record covers has its summary
        self.last = self.donefile.append(record, self._lease)
        if record.kind != "abandon":
            self._cluster.supervisor.committed()
        self._watch()
        remove_unretained(
            self.output, self.donefile, self._config.retention, self._lease, self.checker.damaged
        )

    def _watch(self) -> None:
        newest = filter(None, (self.last.provisional, self.last.checkpoint, self.last.dump))
        self.checker.watch(with_ancestors(self.output, self.donefile, newest))

    def _is_damaged(self, ref: Ref | None) -> bool:
        """Whether it is damaged itself, or builds on a snapshot that is."""
        damaged = self.checker.damaged
        return bool(ref and damaged and damaged & with_ancestors(self.output, self.donefile, [ref]).keys())

    def _dump_parent(self, pass_: Pass) -> Ref | None:
        """The first dump at or after the end of a day is a base."""
        same_day = self._dump and self._dump.pass_.end // MINUTES_PER_DAY == pass_.end // MINUTES_PER_DAY
        return self._dump if same_day and not self._is_damaged(self._dump) else None

    def _checkpoint_parent(self) -> Ref | None:
        """A full checkpoint is due when a restore would have too much to read, or would fail."""
        full, *increments = self._chain_keys or [0]
        too_long = len(self._chain_keys) >= self._config.passes.full_checkpoint_every
        is_due = too_long or sum(increments) > 2 * full or self._is_damaged(self._checkpoint)
        return None if is_due else self._checkpoint

    def _write_snapshot(self, snapshot: Snapshot, shares: list[Saved]) -> tuple[Ref, int]:
        """Completes the servers' files. Returns the manifest's reference, and the number of keys."""
        output, (folder, pass_, parent, model, arrays, state) = self.output, snapshot
        files = [info for share in shares for info in share.files]
        for role, named in arrays.items():
            files.append(write_arrays(output, folder, f"{role}.safetensors", named, role=role))
        if model:
            files += write_model(output, folder, model)
        manifest = Manifest(folder, pass_, parent, tuple(files), len(shares), self._public_config, state)
        return write_manifest(output, manifest), _count_keys(manifest)

    @cached_property
    def _public_config(self) -> dict[str, Any]:
        return self._config.public()

    @cached_property
    def _layout(self) -> str:
        """A digest of the settings that an increment must share with its parent."""
        config = self._config
        tables = {name: settings.model_dump() for name, settings in config.tables.items()}
        parts = [tables, config.embedding.admission_mb, config.cluster.servers, model_fingerprint(config)]
        parts.append(config.choices)
        return checksum(json.dumps(parts).encode())


def _count_keys(manifest: Manifest) -> int:
    return sum(info.count for info in manifest.files)
