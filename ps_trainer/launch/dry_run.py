"""`check`: tries a job out in one process, as far as that can be done without writing anything."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from logging.handlers import BufferingHandler

from passes.commit import resume
from passes.commit.dense_net import DenseNet
from passes.commit.differences import changed_settings
from passes.commit.restore import features_to_initialise, read_stored
from passes.execution.bad_rows import refuse_bad_rows
from passes.execution.dispatch import unfinished
from passes.execution.rates import check_freeze, rates_of
from passes.execution.totals import TaskTotals, no_replay_note
from passes.inputs.identity import refuse_other_data
from passes.inputs.partitions import Partitions
from passes.inputs.plan import Plan, cut_holdout, plan_pass
from passes.schedule import passes_from
from ps_trainer.config import Config
from ps_trainer.data.survey import Survey
from ps_trainer.errors import UserError
from ps_trainer.launch.security import prepare_transport, what_stays_open
from ps_trainer.metrics.scorecard import Scorecard
from ps_trainer.monitor.wording import plural
from ps_trainer.spec import Dataset
from ps_trainer.storage import mask
from ps_trainer.store.donefile import Donefile, Record
from ps_trainer.store.output import Output
from ps_trainer.store.snapshot import despite_retention, read_warm_start
from ps_trainer.table.stats import Baseline
from ps_trainer.wire.in_process import InProcess
from ps_trainer.wire.messages import Applied, Begin, EndPass, Restore, Task, Work
from ps_trainer.wire.transport import Transport
from server.policies.base import Observer
from server.service import Server
from worker.loop import Worker

BATCHES = 2
_PASSES_SEARCHED, _PASSES_SURVEYED = 1440, 48
WARNING = "Warning"

Line = tuple[str, str]  # a heading and its text


def dry_run(config: Config) -> Iterator[Line]:
    """Yields each finding as it is made, and raises what the job itself would."""
    secret = prepare_transport(config.cluster)
    output = Output(config.output, config.storage_options)
    donefile = Donefile(output)
    net, record = DenseNet(config), donefile.last
    refuse_other_data(config, output, record)
    check_freeze(config, net.state)
    cut_holdout(config)
    yield from _plan(config, net)
    for text in what_stays_open(config, secret, over_tcp=bool(config.cluster.address)):
        yield WARNING, text
    lines, ids_by_value = despite_retention(
        lambda: Donefile(output).last, lambda last: _resume_point(config, net, output, last)
    )
    yield from lines
    passes = _passes_with_data(config, resume.next_minute(record))
    plan = next(passes)
    pass_, splits = plan.pass_, plan.splits
    files = len({part.path for split in splits for part in (split.lot.files if split.lot else split.parts)})
    size = sum(split.size for split in splits)
    yield "Data", f"pass {pass_} has {plural(files, 'file')}, {size / 1e6:,.1f} MB"
    is_new = not (record.provisional or record.checkpoint or config.warm_start)
    pretrained = features_to_initialise(config, None) if is_new else []
    with _logged_warnings() as logged:
        yield from _train(plan.config, plan, pretrained, ids_by_value)
        yield from _survey(config.dataset.replace(ids_by_value=ids_by_value), chain([plan], passes))
        net.try_export()
    yield from ((WARNING, text) for text in dict.fromkeys(each.getMessage() for each in logged))


@contextmanager
def _logged_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects what the readers would write to a job's log."""
    log, handler = logging.getLogger("ps_trainer"), BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def _plan(config: Config, net: DenseNet) -> Iterator[Line]:
    passes, train, cluster, data = config.passes, config.train, config.cluster, config.data
    first, end = next(passes_from(passes, None)), passes.span.end
    count = "no end" if end is None else f"{-(-(end - first.start) // passes.minutes):,} in all"
    yield "Passes", f"{plural(passes.minutes, 'minute')} each from {first} ({passes.timezone}), {count}"
    yield "Saves", f"a checkpoint {_every(passes.passes_per_checkpoint)}, a dump {_every(passes.dump_every)}"
    yield "Cluster", f"{train.strategy}, servers: {cluster.servers}, workers: {cluster.workers}"
    dense = sum(feature.size for feature in data.dense)
    yield "Model", f"{config.model.name} with {int(net.offsets[-1]):,} dense weights"
    tables, pairs = plural(len({each.table_name for each in data.sparse}), "table"), config.spec.pairs
    counted = f", and stats for {plural(len(pairs), 'pair')} of them" if pairs else ""
    yield "Features", f"{dense} dense, {len(data.sparse)} sparse in {tables}{counted}"


def _every(passes: int) -> str:
    return "every pass" if passes == 1 else f"every {passes:,} passes"


def _resume_point(config: Config, net: DenseNet, output: Output, record: Record) -> tuple[list[Line], bool]:
    """The lines on where the job starts, and its model's `ids_by_value`."""
    if ref := record.provisional or record.checkpoint:
        start = f"{'within' if record.provisional else 'after'} pass {ref.pass_}, in {output.url}"
        stored = read_stored(config, net, output, ref, warm=False)
        notes = [*map(mask, changed_settings(stored.chain[-1].settings, config.public())), *stored.notes]
        notes += filter(None, [resume.gap(config.passes, record)])
    elif config.warm_start:
        path, stored = read_warm_start(
            config.warm_start,
            config.storage_options,
            lambda source, ref: (source.path(ref.path), read_stored(config, net, source, ref, warm=True)),
        )
        start = f"a new job in {output.url}, warm started from {path}"
        notes = stored.notes
    else:
        return [("Resume", f"a new job in {output.url}")], True
    return [("Resume", start), *(("Change", note) for note in notes)], stored.ids_by_value


def _passes_with_data(config: Config, minute: int | None) -> Iterator[Plan]:
    """Yields the passes from `minute` on that have rows, or else the latest one before it."""
    partitions, no_waiting, awaited = Partitions(config, is_dry_run=True), threading.Event(), list[str]()
    no_waiting.set()
    since = minute and minute - _PASSES_SEARCHED * config.passes.minutes
    trained = [*takewhile(lambda each: each.end <= (minute or 0), passes_from(config.passes, since))]
    found = False
    for passes in (islice(passes_from(config.passes, minute), _PASSES_SEARCHED), reversed(trained)):
        for pass_ in passes:
            stage = config.at(pass_)
            arrival = partitions.wait(pass_, stage.awaited, lambda what, _: awaited.append(what), no_waiting)
            if arrival is None:
                break
            if (plan := plan_pass(stage, pass_, arrival)).splits:
                found = True
                yield plan
                if pass_.end <= (minute or 0):  # an earlier one may lack a column that is new
                    return
        if found:
            return
    cause = f"the job would wait for {awaited[0]}" if awaited else "its partitions hold no files"
    raise UserError(f"data.path: there are no rows to try; {cause}")


def _survey(data: Dataset, passes: Iterator[Plan]) -> Iterator[Line]:
    """A small pass has too few rows to judge a feature by, so later ones are read too."""
    survey = Survey(data)
    for plan in islice(passes, _PASSES_SURVEYED):
        survey.read(plan.splits)
        if survey.has_enough:
            break
    yield "Sample", f"tried each feature by itself on {survey.rows:,} rows"
    yield from ((WARNING, text) for text in survey.warnings())


def _train(config: Config, plan: Plan, pretrained: list[str], ids_by_value: bool) -> Iterator[Line]:
    """Runs one server and one worker. They load no checkpoint, whose tables may not fit in memory."""
    train = config.train.model_copy(update={"strategy": "sync", "accumulate": 1})
    cluster = config.cluster.model_copy(update={"servers": 1})
    data = config.data.model_copy(update={"shuffle": False})  # a shuffle would first read a whole split
    config = config.model_copy(update={"train": train, "cluster": cluster, "data": data})
    net, peers, pushes = DenseNet(config), dict[int, Transport](), list[Applied]()
    server, worker = InProcess(0, peers), Worker(config, InProcess(1, peers), 0)
    server.serve(Server(config, 0, Observer(pushes.append, lambda: False)).handlers())
    server.ask_self(Restore(None, False, net.to_flat({}), net.offsets, 0, pretrained))
    totals, baseline = TaskTotals(Scorecard(config.dataset)), Baseline.empty(config.spec.half_lives)
    for number, (name, splits, counts, _) in enumerate(plan.phases):
        rates = rates_of(config, name, net.state.trainable(config.phases[name].train.freeze), 1.0)
        task = Task(number, plan.pass_, rates, baseline, name, counts, learn=True, may_pause=True)
        task = task._replace(ids_by_value=ids_by_value)
        # A worker that is told to pause still trains the batch whose weights came with that answer.
        server.ask_self(Begin(task, {}, [0], pause_after_steps=BATCHES - 1))
        totals.add_work(0, worker.work(Work(task, unfinished(splits, {}), ask_for_more=False)))
        for push in pushes:
            rows, left_out, bad_samples = push.report[:3]
            if counts:
                totals.add_push(push)
                yield from (("Bad row", str(row)) for row in bad_samples[:3])
            notes = "".join(f", {count:,} left out ({why})" for why, count in left_out.items() if count)
            yield "Batch", f"trained {rows:,} rows{name and f' in phase {name}'}{notes}"
        pushes.clear()
    refuse_bad_rows(totals, config.dataset, f"the first batches of pass {plan.pass_}")
    if totals.why_no_replay:
        yield "Speed", no_replay_note(totals.why_no_replay)
    yield "Keys", f"{server.ask_self(EndPass(plan.pass_, 1)).keys:,} so far"
