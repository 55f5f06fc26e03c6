"""The one place where a job commits. A save takes three steps: capture, write, and commit.

Only the capture holds up training: a thread takes the other two steps, for one save at a time. Whatever needs
the donefile or the history first waits for that thread.

Nothing that is written counts until the donefile's record names it. So a crash at any point before that
leaves only files that nobody refers to, which the next run removes before it saves anything.
"""

import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from msgspec import structs

from passes.commit import records, resume, saves
from passes.commit.checker import Checker
from passes.commit.dense_net import DenseNet
from passes.commit.differences import definitions
from passes.commit.restore import Restored
from passes.commit.saves import SnapshotSize
from passes.commit.stored_rows import write_recent_rows
from passes.commit.stored_state import StoredSetup, read_setup, write_partitions, write_state
from passes.execution.cluster import Cluster
from passes.execution.dense_placement import joined
from passes.schedule import Due
from passes.state import TrainerState
from ps_trainer import progress
from ps_trainer.arrays import Arrays
from ps_trainer.background import in_background
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.errors import Failure
from ps_trainer.outages import single_attempt
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.erasure.erase import LogPause
from ps_trainer.store.history import History, Summary
from ps_trainer.store.lease import Lease
from ps_trainer.store.models import ModelFiles, model_fingerprint, write_model
from ps_trainer.store.output import Output
from ps_trainer.store.record import Record, Ref, checksum
from ps_trainer.store.requests import Result, carry_out
from ps_trainer.store.retention import remove_unretained, with_ancestors
from ps_trainer.store.snapshot import (
    ADDED,
    Manifest,
    StoredBaseline,
    fresh_folder,
    write_arrays,
    write_manifest,
)
from ps_trainer.table.stats import Baseline
from ps_trainer.wire.messages import GetDense, Save, Saved, WriteSaves

log = logging.getLogger("ps_trainer")


class Snapshot(NamedTuple):
    """A checkpoint or a dump that is yet to be written. Its keys stay on the servers until then."""

    manifest: Manifest  # without the list of its files
    model: ModelFiles | None  # if it has no parent
    arrays: dict[str, Arrays]  # by the role of their file


class PendingSave(NamedTuple):
    dump: Snapshot | None
    checkpoint: Snapshot | None
    state: TrainerState
    best: bool  # whether the checkpoint is the best so far on held-out data
    await_keys: Callable[[], list[list[Saved]]]  # gives the files by server, the dump's first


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
        self._spec, self._settings, self._setup = config.public_spec(), config.public(), _setup(config)
        # The parents of the next incremental checkpoint and delta.
        self._checkpoint: Ref | None = None
        self._dump: Ref | None = None
        self._checkpoint_chain: list[SnapshotSize] = []  # from the full one up to that parent
        self._dump_chain: list[SnapshotSize] = []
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
        extendable = restored.chain and read_setup(restored.chain[-1]).layout == self._setup.layout
        self._checkpoint, self._dump = restored.checkpoint if extendable else None, None
        self._checkpoint_chain = [SnapshotSize.of(manifest) for manifest in restored.chain]
        data = self._spec.data.replace(ids_by_value=restored.state.ids_by_value, added=restored.state.added)
        self._spec, self._saving = structs.replace(self._spec, data=data), None
        self._watch()

    def capture(self, pass_: Pass, state: TrainerState, due: Due, best: bool = False) -> PendingSave:
        """Takes the model and the state as they are now, and has the servers begin to write their keys."""
        self.finish()
        dump = checkpoint = None
        weights, for_training = self._net.to_arrays(joined(self._cluster.ask_holders(GetDense())))
        added = {ADDED: state.added_sample.to_arrays()} if state.added_sample else {}
        if due.dump:
            parent = saves.dump_parent(self._unless_damaged(self._dump), self._dump_chain, pass_)
            dump = self._snapshot("inference", pass_, parent, state.baseline, {"dense": weights} | added)
        if due.checkpoint:
            latest = self._unless_damaged(self._checkpoint)
            parent = saves.checkpoint_parent(latest, self._checkpoint_chain, self._config.passes)
            stored, tallies = write_state(state, self._setup)
            arrays = {"dense": weights | for_training, "tallies": tallies} | added | write_partitions(state)
            arrays |= write_recent_rows(state.recent, is_full=not parent)
            checkpoint = self._snapshot(
                "checkpoints", pass_, parent, state.baseline, arrays, state=stored, settings=self._settings
            )
        return PendingSave(
            dump, checkpoint, replace(state), best, self._cluster.start_on_servers(WriteSaves())
        )

    def commit(
        self, pending: PendingSave, summary: Summary | None = None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Has a thread write the snapshots, append the summary and the record, and call `then`."""

        def save() -> None:
            try:
                began = time.perf_counter()
                record = self._write(pending)
                if summary:
                    summary.update(write_seconds=time.perf_counter() - began, finished_at=time.time())
                    self.history.append(summary)
                self._append(record)
                then()
            except Failure as error:
                self._on_failure(error)
                raise

        self._saving = in_background("committer", save)

    def save_checkpoint(self, pass_: Pass, state: TrainerState) -> None:
        self.commit(self.capture(pass_, state, Due(checkpoint=True, dump=False)))

    def save_the_rest(self, state: TrainerState, is_broken: Callable[[Pass], bool]) -> None:
        """Before a stop, checkpoints the passes that no checkpoint holds, unless their weights are broken."""
        self.finish()
        if (unsaved := saves.unsaved_pass(state.finished, self.last)) and not is_broken(unsaved):
            self.save_checkpoint(unsaved, state)

    def repair(self, state: TrainerState, is_broken: Callable[[Pass], bool]) -> None:
        """Between two passes, replaces the snapshots that the checker has found damaged."""
        if not self.checker.has_damage:
            return
        self.finish()
        last = self.last
        damaged = Due(self._is_damaged(last.provisional or last.checkpoint), self._is_damaged(last.dump))
        pass_, due = saves.repairs(damaged, state, last)
        if not pass_ or not any(due) or (saves.unsaved_pass(state.finished, last) and is_broken(pass_)):
            return
        record = self._write(self.capture(pass_, state, due, self._is_best(pass_)))
        self._append(replace(record, kind="pass", reason="damage was repaired"))
        saved = ["a full checkpoint"] * due.checkpoint + ["a base dump"] * due.dump
        log.info("wrote %s of pass %s in place of the damaged one", " and ".join(saved), pass_)

    def publish_accepted(self, state: TrainerState) -> None:
        """Between two passes, publishes the weights whose hold has been accepted, and checkpoints that."""
        self.finish()
        if pass_ := saves.latest_pass(state, self.last):
            due = saves.after_pass(Due(checkpoint=True, dump=True), pass_, self.last, state.guard.may_publish)
            record = self._write(self.capture(pass_, state, due, self._is_best(pass_)))
            self._append(replace(record, kind="pass", reason="a hold was accepted"))

    def reopen(self, earlier: Ref | None) -> None:
        """Gives up the passes after this checkpoint, so that they are trained again. Serving stays."""
        self.finish()
        self._append(records.going_back(self.last, earlier, resume.FOR_LATE_FILES))

    def publish_reopened(self, state: TrainerState) -> None:
        """At the end of a run, publishes a pass that was trained again after `reopen`."""
        self.finish()
        is_outdated = resume.is_dump_outdated(self.donefile.newest_first(), self.last)
        if is_outdated and state.guard.may_publish and (pass_ := saves.latest_pass(state, self.last)):
            record = self._write(self.capture(pass_, state, Due(checkpoint=False, dump=True)))
            self._append(replace(record, kind="pass", reason="late files were trained"))

    def abandon_pass(self, reason: str) -> None:
        """Gives up the provisional checkpoints of the pass under way."""
        self.finish()
        if self.last.provisional:
            self._append(records.going_back(self.last, self.last.checkpoint, reason))

    def note_restore(self, loaded: Ref | None, reason: str | None) -> None:
        """Commits where the servers stand, if that is elsewhere than the last record says."""
        for record in records.after_restore(self.last, loaded, self._config.passes, reason):
            self._append(record)
        self.history.rewind(resume.covered_until(self._config.passes, self.last))

    def roll_back(self, restored: Restored, bad: Pass, reason: str, late_files: Sequence[str]) -> None:
        """Leaves a pass out. If serving is ahead of the restored weights, they are published in its place."""
        record, checkpoint, state = self.last, restored.checkpoint, restored.state
        if checkpoint and saves.republishes(checkpoint, record, state.guard.may_publish):
            record = self._write(self.capture(checkpoint.pass_, state, Due(checkpoint=False, dump=True)))
        lr_factor = self._config.guard.lr_factor
        self._append(records.leaving_out(record, checkpoint, bad, reason, lr_factor, late_files))

    def carry_out_requests(self, pause_logs: LogPause) -> list[Result]:
        """The servers must be restored afterwards, since the snapshots that they came from may change."""
        self.checker.watch({})
        self.history.sync()
        with progress.waiting():
            results = carry_out(self.output, self.donefile, self.history, self._lease, pause_logs)
        self.last = self.donefile.last
        return results

    def remove_unretained(self) -> None:
        """Removes old snapshots, and the leftovers of failed saves. No save may be under way."""
        remove_unretained(
            self.output, self.donefile, self._config.retention, self._lease, self.checker.damaged
        )

    def _snapshot(
        self,
        kind: Literal["checkpoints", "inference"],
        pass_: Pass,
        parent: Ref | None,
        baseline: Baseline,
        arrays: dict[str, Arrays],
        **contents: Any,
    ) -> Snapshot:
        """`contents` are further fields of the manifest."""
        folder = fresh_folder(kind, pass_)
        self._cluster.ask_servers(Save(kind, folder, full=not parent))
        servers, stored = self._cluster.servers, StoredBaseline.of(baseline)
        manifest = Manifest(folder, pass_, self._spec, parent, (), servers, stored, **contents)
        return Snapshot(manifest, None if parent else self._net.files, arrays)

    def _write(self, pending: PendingSave) -> Record:
        """Completes the snapshots, and returns the record that would commit them."""
        try:
            return self._write_snapshots(pending)
        except Failure:
            # If the disk is full, the next run needs this room even to take the lease.
            for snapshot in filter(None, (pending.dump, pending.checkpoint)):
                with suppress(Failure), single_attempt():
                    self.output.remove(snapshot.manifest.folder)
            raise

    def _write_snapshots(self, pending: PendingSave) -> Record:
        dump = checkpoint = None
        shares = pending.await_keys()
        if pending.dump:
            dump, size = self._write_snapshot(pending.dump, [each[0] for each in shares])
            self._dump = dump
            self._dump_chain = [*self._dump_chain, size] if dump.parent else [size]
        if pending.checkpoint:
            checkpoint, size = self._write_snapshot(pending.checkpoint, [each[-1] for each in shares])
            self._checkpoint = checkpoint
            self._checkpoint_chain = [*self._checkpoint_chain, size] if checkpoint.parent else [size]
        return records.after_save(
            self.last, pending.state, self._config, dump, checkpoint, best=pending.best, now=time.time()
        )

    def _append(self, record: Record) -> None:
        self.history.sync()  # so that every pass that the record covers has its summary
        self.last = self.donefile.append(record, self._lease)
        if record.kind != "abandon":
            self._cluster.supervisor.committed()
        self._watch()
        self.remove_unretained()

    def _watch(self) -> None:
        newest = filter(None, (self.last.provisional, self.last.checkpoint, self.last.dump))
        self.checker.watch(with_ancestors(self.output, self.donefile, newest))

    def _is_best(self, pass_: Pass) -> bool:
        return self.last.best is not None and self.last.best.pass_ == pass_

    def _unless_damaged(self, ref: Ref | None) -> Ref | None:
        return None if self._is_damaged(ref) else ref

    def _is_damaged(self, ref: Ref | None) -> bool:
        """Whether it is damaged itself, or builds on a snapshot that is."""
        damaged = self.checker.damaged
        return bool(ref and damaged and damaged & with_ancestors(self.output, self.donefile, [ref]).keys())

    def _write_snapshot(self, snapshot: Snapshot, shares: list[Saved]) -> tuple[Ref, SnapshotSize]:
        """Completes the servers' files. Returns the manifest's reference, and the size."""
        output, folder = self.output, snapshot.manifest.folder
        files = [info for share in shares for info in share.files]
        for role, named in snapshot.arrays.items():
            files.append(write_arrays(output, folder, f"{role}.safetensors", named, role=role))
        if snapshot.model:
            files += write_model(output, folder, snapshot.model, checkpoint=folder.startswith("checkpoints"))
        manifest = structs.replace(snapshot.manifest, files=tuple(files))
        return write_manifest(output, manifest), SnapshotSize.of(manifest)


def _setup(config: Config) -> StoredSetup:
    tables = {name: settings.model_dump() for name, settings in config.tables.items()}
    parts = [
        tables,
        config.spec.stats,
        repr(definitions(config.spec)),
        config.embedding.admission_mb,
        config.cluster.servers,
    ]
    layout = checksum(json.dumps([*parts, model_fingerprint(config.spec)]).encode())
    return StoredSetup(layout, config.train.optimizer.name)
