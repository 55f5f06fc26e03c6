"""Loads the servers with the newest undamaged checkpoint, a warm start, or a new model."""

import logging
import time
from functools import partial
from typing import NamedTuple

from passes.commit import resume
from passes.commit.added import added_columns, carried_sample
from passes.commit.changes import fit
from passes.commit.dense_net import DenseNet
from passes.commit.differences import gives_the_same_inputs, means_the_same, reset_tables
from passes.commit.stored_rows import read_recent_rows
from passes.commit.stored_state import PARTITIONS, read_partitions, read_setup, read_state
from passes.execution.cluster import Cluster
from passes.execution.dense_placement import cut
from passes.guard.verdict import GuardState, after_setback
from passes.state import TrainerState
from ps_trainer.arrays import Arrays
from ps_trainer.clock import to_datetime
from ps_trainer.config import Config
from ps_trainer.errors import DamageError
from ps_trainer.monitor.live.monitor import Monitor
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.models import read_model_files
from ps_trainer.store.output import Output
from ps_trainer.store.record import Ref
from ps_trainer.store.snapshot import ADDED, WEIGHTS, Manifest, read_arrays, read_chain, read_warm_start
from ps_trainer.wire.messages import Restore

log = logging.getLogger("ps_trainer")


class Restored(NamedTuple):
    checkpoint: Ref | None  # None for a new job, warm started or not
    chain: list[Manifest]
    state: TrainerState


class Stored(NamedTuple):
    """The parts of a checkpoint that fit the config, except for its tables."""

    chain: list[Manifest]
    dense: Arrays
    tallies: Arrays
    notes: list[str]  # tell the user what starts fresh or is dropped
    setback: str | None  # why the model may now be worse than the checkpoint's
    added_sample: Arrays | None
    partitions: Arrays | None

    @property
    def ids_by_value(self) -> bool:
        """A model keeps the rule that its keys were made by."""
        return self.chain[-1].spec.data.ids_by_value


class Restorer:
    def __init__(
        self,
        config: Config,
        output: Output,
        donefile: Donefile,
        cluster: Cluster,
        net: DenseNet,
        monitor: Monitor,
    ) -> None:
        self._config, self._output, self._donefile = config, output, donefile
        self._cluster, self._net, self._monitor = cluster, net, monitor

    def restore(self, *, provisional: bool) -> Restored:
        """With `provisional`, a checkpoint from within a pass may be used."""
        damage, last = None, self._donefile.last
        for ref in resume.candidates(last, self._donefile.checkpoints(), self._output.exists, provisional):
            if damage:
                self._monitor.event("fallback", f"{damage}; going back to the checkpoint of {ref.pass_}")
            try:
                return self._resume(ref)
            except DamageError as error:
                damage = error
        if damage and last.checkpoint:  # starting over would throw away all that was learned
            raise DamageError(f"{damage}, and no earlier checkpoint is whole. Restore the output from a copy")
        if damage:
            self._monitor.event("fallback", f"{damage}; going back to the start of the first pass")
        return self._start()

    def _resume(self, ref: Ref) -> Restored:
        started = time.perf_counter()
        stored = read_stored(self._config, self._net, self._output, ref, warm=False)
        state = read_state(self._config.spec, stored.chain[-1], stored.tallies)
        state.ids_by_value = stored.ids_by_value
        state.partitions = read_partitions(state.partitions, stored.partitions)
        old, new = stored.chain[-1].spec.data, self._config.spec.data
        state.added = added_columns(old, new)
        state.added_sample = carried_sample(stored.added_sample, old, new.replace(added=state.added))
        if gives_the_same_inputs(stored.chain[-1].spec, self._config.spec):
            read_recent_rows(self._output, stored.chain, state.recent)
        if stored.setback:
            state.guard = after_setback(
                state.guard, stored.setback, ref.pass_.start if state.progress else ref.pass_.end
            )
        keys = self._fill_servers(ref, stored, state.steps, warm=False)
        place = f"{'within' if state.progress else 'after'} pass {ref.pass_}"
        log.info("resuming %s: loaded %s keys in %.2f s", place, f"{keys:,}", time.perf_counter() - started)
        for note in stored.notes:
            self._monitor.event("warning", note)
        return Restored(ref, stored.chain, state)

    def _start(self) -> Restored:
        config, state = self._config, TrainerState.new(self._config.spec)
        if config.warm_start is None:
            self._fill_servers(None, None, 0, warm=False)
        else:
            read_warm_start(config.warm_start, config.storage_options, partial(self._warm_start, state))
        return Restored(None, [], state)

    def _warm_start(self, state: TrainerState, output: Output, ref: Ref) -> None:
        stored = read_stored(self._config, self._net, output, ref, warm=True)
        keys = self._fill_servers(ref, stored, 0, warm=True)
        log.info("warm start: loaded %s keys from %s", f"{keys:,}", output.path(ref.path))
        for note in stored.notes:
            self._monitor.event("warning", f"warm start: {note}")
        state.ids_by_value = stored.ids_by_value
        state.guard, state.seen_until = GuardState(trained=not stored.setback), _seen_until(stored.chain[-1])
        if means_the_same(stored.chain[-1].spec.data.labels[0], self._config.spec.data.labels[0]):
            state.baseline = stored.chain[-1].read_baseline().carried_to(self._config.spec.half_lives)

    def _fill_servers(self, ref: Ref | None, stored: Stored | None, steps: int, *, warm: bool) -> int:
        dense, pretrained = stored.dense if stored else {}, features_to_initialise(self._config, stored)
        whole, workers = self._net.to_flat(dense), self._cluster.workers
        whole, offsets = self._cluster.dense.load(whole, self._net.offsets, steps, workers)
        old, new = stored.chain[-1].spec if stored else self._config.spec, self._config.spec
        dropped = reset_tables(old, new), not means_the_same(old.data.labels[0], new.data.labels[0])
        by_value = old.data.ids_by_value
        requests = [
            Restore(ref, warm, each, offsets, steps, pretrained, *dropped, by_value)
            for each in cut(whole, self._cluster.servers)
        ]
        return sum(self._cluster.ask_each_server(requests))


def read_stored(config: Config, net: DenseNet, output: Output, ref: Ref, *, warm: bool) -> Stored:
    chain = read_chain(output, ref)
    manifest, old, new = chain[-1], chain[-1].spec, config.spec
    arrays = {
        info.role: read_arrays(output, manifest, info)
        for info in manifest.files
        if info.role in ("dense", "tallies", ADDED, PARTITIONS)
    }
    files = read_model_files(output, chain[0])
    dense, notes, setback = fit(old, new, arrays["dense"], net.initial, old_files=files, warm=warm)
    if (was := read_setup(manifest).optimizer) != (now := config.train.optimizer.name):
        notes.append(f"train.optimizer was {was}, so the state of {now} starts fresh")
        dense = {name: array for name, array in dense.items() if name.startswith(WEIGHTS)}
    if setback and not warm:
        notes.append(f"{setback}, so nothing is published until the model has caught up with the served one")
    if warm and config.passes.span.start < (seen_until := _seen_until(manifest)):
        notes.append(
            f"its model has learned up to {to_datetime(seen_until):%Y%m%d %H:%M}, and passes.days starts "
            "before that. Up to there the metrics flatter, since it has seen those rows or later ones"
        )
    same_metrics = (old.data.label_names, old.data.regressions) == (
        new.data.label_names,
        new.data.regressions,
    )
    return Stored(
        chain,
        dense,
        arrays["tallies"] if same_metrics else {},
        notes,
        setback,
        arrays.get(ADDED),
        arrays.get(PARTITIONS),
    )


def features_to_initialise(config: Config, stored: Stored | None) -> list[str]:
    """The features with an `init_from` whose tables are not loaded from the checkpoint."""
    old = stored.chain[-1].spec if stored else None
    loaded = old.tables.keys() - set(reset_tables(old, config.spec)) if old else set()
    return [each.name for each in config.data.sparse if each.init_from and each.table_name not in loaded]


def _seen_until(manifest: Manifest) -> int:
    """The minute up to which a checkpoint's model has learned, in its own job or before its warm start."""
    return max(manifest.pass_.end, manifest.state["seen_until"])
