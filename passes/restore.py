"""Puts a checkpoint into the servers: the newest that is whole, or a warm start, or a new model."""

import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from passes.changes import fit
from passes.guard import Memory
from passes.job import Job
from passes.ledger import new_tally
from passes.net import Arrays, Net
from passes.standing import Standing
from ps_trainer.config import Config
from ps_trainer.errors import DamageError
from ps_trainer.store.donefile import Ref
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import Manifest, locate, read_arrays, read_chain
from ps_trainer.wire.messages import Restore

log = logging.getLogger("ps_trainer")


class Restored(NamedTuple):
    checkpoint: Ref | None  # of this job
    chain: list[Manifest]
    standing: Standing


class Stored(NamedTuple):
    """All of a checkpoint but its tables, as far as it fits the config."""

    chain: list[Manifest]
    dense: Arrays
    tallies: Arrays
    notes: list[str]
    whole: bool  # no dense weight starts fresh


def restore(job: Job, *, provisional: bool) -> Restored:
    """With `provisional`, a checkpoint from within a pass will do. Damage never leads to a fresh start."""
    damage = None
    for ref in _candidates(job, provisional):
        if damage:
            job.monitor.event("fallback", f"{damage}; going back to the checkpoint of {ref.pass_}", None)
        try:
            return _resume(job, ref)
        except DamageError as error:
            damage = error
    if damage and job.donefile.last.checkpoint:
        raise DamageError(f"{damage}, and no earlier checkpoint is whole. Restore the output from a copy")
    if damage:
        job.monitor.event("fallback", f"{damage}; going back to the start of the first pass", None)
    return _start(job)


def read_stored(config: Config, net: Net, output: Output, ref: Ref, *, warm: bool) -> Stored:
    chain = read_chain(output, ref)
    manifest, old = chain[-1], Config.model_validate(chain[-1].config)
    arrays = {
        info.role: read_arrays(output, ref.path, info)
        for info in manifest.files
        if info.role in ("dense", "tallies")
    }
    dense, notes, whole = fit(old, config, arrays["dense"], net.initial, warm=warm)
    same_metrics = old.data.label == config.data.label and old.train.regression == config.train.regression
    return Stored(chain, dense, arrays["tallies"] if same_metrics else {}, notes, whole)


def _candidates(job: Job, provisional: bool) -> Iterator[Ref]:
    last = job.donefile.last
    if provisional and last.provisional:
        yield last.provisional
    # Older ones that retention has removed are no candidates.
    yield from (
        ref for ref in job.donefile.checkpoints() if ref == last.checkpoint or job.output.exists(ref.path)
    )


def _resume(job: Job, ref: Ref) -> Restored:
    started = time.perf_counter()
    stored = read_stored(job.config, job.net, job.output, ref, warm=False)
    standing = Standing.load(job.config, stored.chain[-1].state, stored.tallies)
    if not stored.whole:  # to the guard this is a new model, which cannot be held to the old one's AUC
        standing.memory = Memory()
    keys = _fill_servers(job, ref, stored.dense, standing.steps, warm=False)
    place = f"{'within' if standing.unfinished else 'after'} pass {ref.pass_}"
    log.info("resuming %s: loaded %s keys in %.2f s", place, f"{keys:,}", time.perf_counter() - started)
    for note in stored.notes:
        job.monitor.event("warning", note, None)
    return Restored(ref, stored.chain, standing)


def _start(job: Job) -> Restored:
    standing = Standing(new_tally(job.config))
    if job.config.warm_start is None:
        _fill_servers(job, None, {}, 0, warm=False)
    else:
        output, ref = locate(job.config.warm_start, job.config.storage_options)
        stored = read_stored(job.config, job.net, output, ref, warm=True)
        keys = _fill_servers(job, ref, stored.dense, 0, warm=True)
        standing.memory = Memory(trained=stored.whole)
        log.info("warm start: loaded %s keys from %s", f"{keys:,}", output.path(ref.path))
        for note in stored.notes:
            log.warning("warm start: %s", note)
    return Restored(None, [], standing)


def _fill_servers(job: Job, ref: Ref | None, dense: Arrays, steps: int, *, warm: bool) -> int:
    requests = [Restore(ref, warm, each, job.net.offsets, steps) for each in job.net.to_slices(dense)]
    return sum(job.cluster.ask_each_server(requests))
