"""Makes an earlier checkpoint the resume point and the served model, with one more record."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np
from msgspec import Struct

from ps_trainer.clock import Pass
from ps_trainer.config.passes import DumpSettings
from ps_trainer.errors import UserError
from ps_trainer.store import snapshot
from ps_trainer.store.donefile import Donefile, Ref
from ps_trainer.store.folders import find_retained, named_pass
from ps_trainer.store.history import History, Summary
from ps_trainer.store.lease import Lease
from ps_trainer.store.output import Output
from ps_trainer.store.record import Skip
from ps_trainer.store.rows import load_rows, tables_for, write_dump_rows
from ps_trainer.store.snapshot import Manifest
from ps_trainer.table.saving.changes import Since


class Rollback(Struct, frozen=True, tag="rollback"):
    """Goes back to the checkpoint of `to`, and leaves the passes in `skip` out. All are DAY/PASS."""

    to: str
    skip: tuple[str, ...] = ()

    def resolve(self, output: Output, donefile: Donefile) -> tuple[Ref, list[Pass]]:
        """The checkpoint and the passes that it names. This needs no lease."""
        if not (latest := donefile.last.checkpoint):
            raise UserError(f"{output.url} holds no checkpoint; give the output folder of a job")
        target = find_retained(output, donefile.checkpoints(), self.to, "checkpoint")
        left_out = [named_pass(text, latest.pass_.minutes) for text in self.skip]
        if trained := [pass_ for pass_ in left_out if pass_.start < target.pass_.end]:
            raise UserError(
                f"--skip {trained[0]}: the checkpoint of {target.pass_} has trained on that pass; "
                "roll back to one before it"
            )
        return target, left_out


def roll_back(output: Output, donefile: Donefile, history: History, lease: Lease, rollback: Rollback) -> str:
    """Returns a sentence on what is published now."""
    last, (target, left_out) = donefile.last, rollback.resolve(output, donefile)
    undone = takewhile(lambda each: each["start"] >= target.pass_.end, history.newest_first())
    summaries = list(undone)[::-1] if left_out else []
    skips = {_skip(pass_, summaries) for pass_ in left_out}
    chain = snapshot.read_chain(output, target)
    record = replace(
        last,
        kind="rollback",
        day=target.pass_.day,
        through=target.pass_,
        base_key=last.next_base_key(time.time()),
        checkpoint=target,
        provisional=None,
        dump=publish(output, chain),
        best=last.best_up_to(target),
        skips=tuple(sorted(skips.union(last.skips))),
        reason=f"rolled back to {target.pass_} by hand",
    )
    donefile.append(record, lease)
    history.rewind(target.pass_.end)
    return f"Rolled back to {chain[-1].description}."


def _skip(pass_: Pass, summaries: Sequence[Summary]) -> Skip:
    """The late files that the pass took are left out with it, since they may be what spoilt it."""
    own = (each for each in summaries if pass_.start <= each["start"] < pass_.end)
    late_files = tuple(path for each in own for path in each.get("late_files", ()))
    return Skip(pass_.start, pass_.end, "left out by hand", late_files=late_files)


def publish(output: Output, chain: list[Manifest]) -> Ref:
    """Writes a checkpoint as a base dump, with no more than one server's keys in memory."""
    full, newest = chain[0], chain[-1]
    folder, spec, embedding = (
        snapshot.fresh_folder("inference", newest.pass_),
        newest.spec,
        newest.settings["embedding"],
    )
    memory = {key: embedding.get(key) for key in ("memory_mb", "spill_path")}
    if not os.path.isdir(memory["spill_path"] or "."):  # this host may be no server's
        memory["spill_path"] = None
    dump_settings = DumpSettings.model_validate(newest.settings["dump"], extra="ignore")
    not_finite = UserError(
        f"the checkpoint of {newest.pass_} has weights that are not finite; choose an earlier one"
    )
    weights = snapshot.read_weights(output, newest)
    if any(np.isnan(array).any() for array in weights.values()):
        raise not_finite
    named = {snapshot.WEIGHTS + name: array for name, array in weights.items()}
    files = [snapshot.write_arrays(output, folder, "dense.safetensors", named, role="dense")]
    for source, role in ((full, "model"), (newest, snapshot.ADDED)):
        for info in (info for info in source.files if info.role == role):
            data = snapshot.read_bytes(output, source.folder, info)
            files.append(snapshot.write_bytes(output, folder, info.name, data, role=role))
    for shard in range(newest.servers):
        tables = tables_for(spec, spec.tables, shard, newest.servers, **memory)
        load_rows(output, chain, tables)
        if not tables.finite(since=None):
            raise not_finite
        files += write_dump_rows(output, folder, tables.capture(Since.DUMP, full=True), dump_settings)
    manifest = Manifest(folder, newest.pass_, spec, None, tuple(files), newest.servers, newest.baseline)
    return snapshot.write_manifest(output, manifest)
