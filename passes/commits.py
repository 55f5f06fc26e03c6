"""Writes checkpoints and dumps, and commits them: files, then the manifest, then the record."""

import json
import time
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from passes import resume
from passes.job import Job
from passes.net import Arrays
from passes.predictions import discard_predictions
from passes.restore import Restored
from passes.standing import Standing
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.store.donefile import Record, Ref
from ps_trainer.store.models import model_fingerprint, write_model
from ps_trainer.store.record import Skip, checksum
from ps_trainer.store.retention import remove_unretained
from ps_trainer.store.snapshot import Manifest, fresh_folder, write_arrays, write_manifest
from ps_trainer.wire.messages import GetDense, Save


class Chain(NamedTuple):
    """A full checkpoint and the increments on it: what a restore would have to read."""

    tip: Ref
    length: int
    full_keys: int
    increment_keys: int

    def extended(self, ref: Ref, manifest: Manifest) -> "Chain":
        return Chain(ref, self.length + 1, self.full_keys, self.increment_keys + _keys(manifest))

    def is_long(self, most: int) -> bool:
        return self.length >= most or self.increment_keys > 2 * self.full_keys


class Commits:
    """Serves from one restore to the next. `record` gathers what the next commit will say."""

    def __init__(self, job: Job, restored: Restored) -> None:
        self.record = job.donefile.last
        self._job = job
        self._chain: Chain | None = None
        if restored.checkpoint and restored.chain[-1].state["layout"] == self._layout:
            full, *increments = restored.chain
            added = sum(map(_keys, increments))
            self._chain = Chain(restored.checkpoint, len(restored.chain), _keys(full), added)
        self._base_due = True  # the servers' weights may differ from those that serving holds

    def note_pass(self, pass_: Pass, lr_factor: float) -> None:
        self.record = replace(resume.covering(self.record, pass_, self._job.config), lr_factor=lr_factor)
        self._base_due |= pass_.ends_day

    def write_checkpoint(self, pass_: Pass, standing: Standing, *, best: bool = False) -> None:
        chain = self._chain
        if chain and chain.is_long(self._job.config.passes.full_checkpoint_every):
            chain = None
        state, tallies = standing.store()
        weights, optimizer = self._job.net.to_arrays(self._job.cluster.ask_servers(GetDense()))
        arrays = {"dense": weights | optimizer, "tallies": tallies}
        state["layout"] = self._layout
        ref, manifest = self._write("checkpoints", pass_, chain.tip if chain else None, arrays, state)
        self._chain = chain.extended(ref, manifest) if chain else Chain(ref, 1, _keys(manifest), 0)
        if standing.unfinished:
            self.record = replace(
                self.record, kind="provisional", day=pass_.day, provisional=ref, reason=None
            )
        else:
            kept = ref if best else self.record.best
            self.record = replace(self.record, checkpoint=ref, provisional=None, best=kept)

    def write_dump(self, pass_: Pass) -> None:
        weights, _ = self._job.net.to_arrays(self._job.cluster.ask_servers(GetDense()))
        parent = None if self._base_due else self.record.dump
        ref, _ = self._write("inference", pass_, parent, {"dense": weights}, {})
        base_key = self.record.base_key if parent else self.record.next_base_key(time.time())
        self.record, self._base_due = replace(self.record, dump=ref, base_key=base_key), False

    def commit(self) -> None:
        job = self._job
        job.history.sync()
        self.record = job.donefile.append(self.record, job.lease)
        if self.record.kind != "abandon":
            job.cluster.supervisor.committed()
        remove_unretained(job.output, job.donefile, job.config.retention, job.lease)

    def abandon_pass(self, pass_: Pass, reason: str) -> None:
        """Gives up the pass's provisional checkpoint, if there is one, and its predictions."""
        last: Record = self._job.donefile.last
        if last.provisional:
            self.record = resume.going_back(last, last.checkpoint, reason)
            self.commit()
        if self._job.config.passes.save_predictions:
            discard_predictions(self._job.output, pass_)

    def roll_back(self, restored: Restored, bad: Pass, reason: str) -> None:
        """Serving goes back with the servers if it was ahead, and if their weights may be published."""
        last, checkpoint = self.record, restored.checkpoint
        ahead = checkpoint and last.dump and last.dump.pass_.end > checkpoint.pass_.end
        if checkpoint and ahead and restored.standing.memory.may_publish:
            self.write_dump(checkpoint.pass_)
        self.record = replace(
            resume.going_back(replace(self.record, day=bad.day), checkpoint, reason),
            kind="rollback",
            skips=(*last.skips, Skip(bad.start, bad.end, reason, self._job.config.guard.lr_factor)),
            rollbacks=last.rollbacks + 1,
        )
        self.commit()

    def _write(
        self,
        kind: Literal["checkpoints", "inference"],
        pass_: Pass,
        parent: Ref | None,
        arrays: dict[str, Arrays],
        state: dict[str, Any],
    ) -> tuple[Ref, Manifest]:
        job, folder = self._job, fresh_folder(kind, pass_)
        files = [info for share in job.cluster.ask_servers(Save(kind, folder, not parent)) for info in share]
        for role, named in arrays.items():
            files.append(write_arrays(job.output, folder, f"{role}.safetensors", named, role=role))
        if not parent:
            files += write_model(job.output, folder, job.net.files)
        manifest = Manifest(folder, pass_, parent, tuple(files), job.cluster.servers, self._public, state)
        return write_manifest(job.output, manifest), manifest

    @cached_property
    def _public(self) -> dict[str, Any]:
        return self._job.config.public()

    @cached_property
    def _layout(self) -> str:
        return _layout(self._job.config)


def _layout(config: Config) -> str:
    """A digest of what an increment must share with its parent."""
    tables = {name: settings.model_dump() for name, settings in config.tables.items()}
    parts = [tables, config.embedding.admission_mb, config.cluster.servers, model_fingerprint(config)]
    return checksum(json.dumps(parts).encode())


def _keys(manifest: Manifest) -> int:
    return sum(info.count for info in manifest.files)
