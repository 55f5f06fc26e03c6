"""Tries a job out in one process, as far as can be done without writing anything."""

import threading
from collections.abc import Iterator
from itertools import islice

from passes import resume
from passes.bad_rows import refuse_bad_rows
from passes.ledger import Ledger, new_tally
from passes.net import Net
from passes.partitions import Partitions
from passes.plan import cut_holdout, plan_pass
from passes.rates import check_freeze, rates_of
from passes.restore import read_stored
from passes.schedule import passes_from
from ps_trainer.clock import Pass
from ps_trainer.config import Config
from ps_trainer.data.reader import Reader
from ps_trainer.data.splits import Split
from ps_trainer.errors import UserError
from ps_trainer.models.build import build_model
from ps_trainer.models.network import Network, pick_device
from ps_trainer.monitor.wording import plural
from ps_trainer.store.donefile import Donefile, Record
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import locate
from ps_trainer.table.lookup import Lookup
from ps_trainer.wire.messages import Assignment, Pull, Push, Restore, Task, Weights, Work
from server.shard import Shard
from worker.chunks import read_chunks
from worker.gradients import MergedGradients

BATCHES = 2
_PASSES_SEARCHED = 1440

Line = tuple[str, str]  # a heading and its text


def rehearse(config: Config) -> Iterator[Line]:
    """Yields each finding as it is made, and raises what the job itself would."""
    net, output = Net(config), Output(config.output, config.storage_options)
    record = Donefile(output).last
    check_freeze(config, net.state)
    cut_holdout(config)
    yield from _plan(config, net)
    yield from _resume_point(config, net, output, record)
    pass_, splits = _find_data(config, resume.next_minute(record))
    files, size = len({split.path for split in splits}), sum(split.size for split in splits)
    yield "Data", f"pass {pass_} has {plural(files, 'file')}, {size / 1e6:,.1f} MB"
    yield from _train(config.at(pass_), net, pass_, splits)
    net.trace_if_in_doubt()


def _plan(config: Config, net: Net) -> Iterator[Line]:
    passes, train, cluster, data = config.passes, config.train, config.cluster, config.data
    first, end = next(passes_from(passes, None)), passes.span.end
    count = "no end" if end is None else f"{-(-(end - first.start) // passes.minutes):,} in all"
    yield "Passes", f"{passes.minutes} minutes each from {first} ({passes.timezone}), {count}"
    yield "Saves", f"a checkpoint {_every(passes.checkpoint_every)}, a dump {_every(passes.dump_every)}"
    yield "Cluster", f"{train.strategy}, servers: {cluster.servers}, workers: {cluster.workers}"
    dense = sum(feature.size for feature in data.dense)
    yield "Model", f"{config.model.name} with {int(net.offsets[-1]):,} dense weights"
    yield "Features", f"{dense} dense, {len(data.sparse)} sparse in {plural(len(config.tables), 'table')}"


def _every(passes: int) -> str:
    return "every pass" if passes == 1 else f"every {passes:,} passes"


def _resume_point(config: Config, net: Net, output: Output, record: Record) -> Iterator[Line]:
    notes = []
    if ref := record.provisional or record.checkpoint:
        yield "Resume", f"{'within' if record.provisional else 'after'} pass {ref.pass_}, in {output.url}"
        notes = read_stored(config, net, output, ref, warm=False).notes
        notes += filter(None, [resume.gap(config, record)])
    elif config.warm_start:
        source, ref = locate(config.warm_start, config.storage_options)
        yield "Resume", f"a new job in {output.url}, warm started from {source.path(ref.path)}"
        notes = read_stored(config, net, source, ref, warm=True).notes
    else:
        yield "Resume", f"a new job in {output.url}"
    yield from (("Change", note) for note in notes)


def _find_data(config: Config, minute: int | None) -> tuple[Pass, list[Split]]:
    """The next pass that has rows; failing that, the first."""
    partitions, no_waiting, awaited = Partitions(config), threading.Event(), list[str]()
    no_waiting.set()
    for start in (minute, None):
        for pass_ in islice(passes_from(config.passes, start), _PASSES_SEARCHED):
            stage = config.at(pass_)
            arrival = partitions.wait(pass_, stage.data, lambda what, _: awaited.append(what), no_waiting)
            if arrival is None:
                break
            if splits := plan_pass(stage, pass_, arrival.files).splits:
                return pass_, splits
    cause = f"the job would wait for {awaited[0]}" if awaited else "its partitions hold no files"
    raise UserError(f"data.path: there are no rows to try; {cause}")


def _train(config: Config, net: Net, pass_: Pass, splits: list[Split]) -> Iterator[Line]:
    """On one server with empty tables, since a checkpoint's tables may not fit into this machine."""
    train = config.train.model_copy(update={"strategy": "async"})
    cluster = config.cluster.model_copy(update={"servers": 1})
    config = config.model_copy(update={"train": train, "cluster": cluster})
    shard = Shard(config, 0, Restore(None, False, Net(config).to_slices({})[0], net.offsets, 0))
    task = Task(0, pass_, rates_of(config, net.state, 1.0), learn=True)
    lookup, network = Lookup(config), Network(config, build_model(config), pick_device(train, 0))
    computation = MergedGradients(config, Work(task, [], False, 1), lookup, network)
    reader = Reader(config.data, batch_size=train.batch_size, seed=config.seed, regression=train.regression)
    assignments = [Assignment(number, split, 0) for number, split in enumerate(splits)]
    ledger = Ledger(new_tally(config))
    for chunk in islice(read_chunks(reader, assignments, 1, cross_splits=False, limit=None), BATCHES):
        yield from (("Bad row", str(row)) for row in chunk.bad_samples[:3])
        indexed = lookup.index(chunk.rows)
        found = shard.find(indexed.keys)
        weights = Weights(*shard.read(Pull(0, indexed.keys, False), found), shard.steps, False)
        network.state.load(weights.dense, weights.buffers)
        update, report = computation.compute(chunk, indexed, weights)
        ledger.count(0, Push(0, chunk.spans, update, report), 0)
        if update:
            shard.apply(task, found, update)
        left_out = "".join(f", {rows:,} left out ({why})" for why, rows in report.left_out.items() if rows)
        yield "Batch", f"trained {report.rows:,} rows{left_out}; {len(shard.tables):,} keys so far"
    refuse_bad_rows(config, ledger, f"the first batches of pass {pass_}")
