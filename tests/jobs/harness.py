"""A folder with data and a config, in which tests run jobs and read what they leave.

A command runs in the test's own process, unless one of its faults needs real ones or `real` is set. Real
processes use `cluster.transport`.
"""

import multiprocessing
import os
import sys
from collections import Counter
from itertools import count, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from passes.commit.stored_rows import read_recent_rows
from passes.execution.recent_rows import RecentRows
from ps_trainer.monitor.reports.status import read_status
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, tables_for
from ps_trainer.store.snapshot import read_arrays, read_chain
from tests.jobs.faults import RECORD, Fault, ask_to_stop, pause_for_saves, skip_tracing
from tests.jobs.in_process import run_command

STRATEGIES = ["async", "sync", "half_async", "geo", "collective"]
TRANSPORTS = [None, "zmq"]  # the default is torch RPC in a private network
FEATURES = ["user", "item", "tags"]

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.jobs.preload"])


def draw(rng, rows, first_row=0, users=300):
    """Columns whose clicks depend on the user, the item and the price."""
    user, item = rng.integers(0, users, rows), rng.integers(0, 40, rows)
    price = rng.random(rows).round(3)
    logit = 1.5 * np.sin(user * 7.0) + 2 * np.sin(item * 3.0) + price - 1
    click, sizes = rng.random(rows) < 1 / (1 + np.exp(-logit)), rng.integers(0, 4, rows)
    tags = map(str, rng.integers(0, 20, sizes.sum()).tolist())
    return {
        "row": list(range(first_row, first_row + rows)),
        "click": click.astype(int).tolist(),
        "price": price.tolist(),
        "user": user.tolist(),
        "item": item.tolist(),
        "tags": ["|".join(islice(tags, size)) for size in sizes.tolist()],
    }


def to_csv(columns):
    lines = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def _run_command(arguments, folder, console, patches):
    from ps_trainer.cli import main

    descriptor = os.open(console, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.chdir(folder)
    for patch in patches:
        patch()
    sys.argv = ["ps-trainer", *arguments]
    main()


class Run:
    def __init__(self, arguments, folder, console, patches):
        self._console = console
        console.touch()
        self.process = processes.Process(target=_run_command, args=(arguments, folder, console, patches))
        self.process.start()

    @property
    def console(self):
        return self._console.read_text()

    def wait(self, expect=0):
        self.process.join(200)
        assert self.process.exitcode == expect, f"exit status {self.process.exitcode}:\n{self.console}"
        return self.console


class Site:
    def __init__(self, folder, traces=True):
        folder.mkdir(exist_ok=True)
        self.folder, self.runs, self.real = folder, [], False
        self.traces = traces  # whether saves hold a program; without one, a model is served by its class
        self.files = {}  # by path: the columns that it holds
        self.settings = {
            "output": "output",
            "passes.days": "20240101+1",
            "passes.minutes": 360,
            "data.partition_minutes": 360,
            "data.path": "data/%Y%m%d/%H",
            "data.label": "click",
            "data.dense": ["price"],
            "data.sparse": ["user", "item", {"name": "tags", "separator": "|"}],
            "data.keep": ["row"],
            "train.batch_size": 32,
            "train.push_num": 5,
        }
        self._rng, self._numbers, self._rows = np.random.default_rng(0), count(), 0

    # Data

    def partition(self, index):
        """Passes count from 0 here, and a day has four."""
        return self.folder / f"data/202401{index // 4 + 1:02}/{index % 4 * 6:02}"

    def write_pass(self, index, *sizes, ready=True, edit=None, **options):
        folder = self.partition(index)
        folder.mkdir(parents=True, exist_ok=True)
        for number, rows in enumerate(sizes):
            columns = draw(self._rng, rows, self._rows, **options)
            self._rows += rows
            if edit:
                edit(columns)
            self.files[folder / f"part-{number}.csv"] = columns
            (folder / f"part-{number}.csv").write_text(to_csv(columns))
        if ready:
            (folder / "_SUCCESS").touch()

    def write_days(self, days, *sizes, edits=None, **options):
        """Files of these sizes in each pass that has none yet. `edits` change the columns of some passes."""
        for index in range(4 * days):
            if not self.partition(index).exists():
                self.write_pass(index, *sizes, edit=(edits or {}).get(index), **options)
        self.settings["passes.days"] = f"20240101+{days}"

    def columns(self, index):
        parts = [columns for path, columns in self.files.items() if path.parent == self.partition(index)]
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def forget(self, index):
        """Takes a pass out of what the model is expected to have seen."""
        self.files = {path: each for path, each in self.files.items() if path.parent != self.partition(index)}

    def empty(self, index):
        for path in self.partition(index).glob("*.csv"):
            path.unlink()
        self.forget(index)

    # Jobs

    def write_config(self):
        nested = {}
        for key, value in self.settings.items():
            *sections, last = key.split(".")
            place = nested
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value
        (self.folder / "config.yaml").write_text(yaml.safe_dump(nested))
        return self.folder / "config.yaml"

    def launch(self, *arguments, patches=()):
        console = self.folder / f"console-{next(self._numbers)}.txt"
        self.runs.append(
            Run([str(each) for each in arguments], self.folder, console, self._with_own(patches))
        )
        return self.runs[-1]

    def _with_own(self, patches):
        return patches if self.traces else (skip_tracing, *patches)

    def command(self, *arguments, expect=0, patches=()):
        if self.real or any(getattr(patch, "needs_processes", False) for patch in patches):
            return self.launch(*arguments, patches=patches).wait(expect)
        status, console = run_command(arguments, self.folder, self._with_own(patches))
        assert status == expect, f"exit status {status}:\n{console}"
        return console

    def start(self, *patches):
        return self.launch("train", self.write_config(), patches=patches)

    def train(self, *patches, expect=0):
        console = self.command("train", self.write_config(), expect=expect, patches=patches)
        assert all(patch.fired for patch in patches if hasattr(patch, "fired")), console
        return console

    def marker(self):
        return self.folder / f"fault-{next(self._numbers)}"

    def fault(self, target, nth=1, **options):
        return Fault(self.marker(), target, nth, **options)

    def train_until(self, target, nth, **options):
        """Trains, and stops cleanly at the `nth` call of `target`."""
        pauses = [pause_for_saves] if target == RECORD else []
        return self.train(self.fault(target, nth, action=ask_to_stop, **options), *pauses, expect=143)

    def close(self):
        for run in self.runs:
            run.process.kill()
            run.process.join()

    # Results

    @property
    def output(self):
        name = self.settings["output"]
        return Output(name if "://" in name else self.folder / name, self.settings.get("storage_options"))

    @property
    def records(self):
        return list(Donefile(self.output).newest_first())[::-1]

    def status(self):
        return read_status(self.output, None)

    def passes(self, key):
        return [summary[key] for summary in self.status()["passes"]]

    def state(self, checkpoint=None):
        """All of a checkpoint, by default the last, as named arrays with keys in the order of their ids."""
        output = self.output
        chain = read_chain(output, checkpoint or Donefile(output).last.checkpoint)
        dense = next(info for info in chain[-1].files if info.role == "dense")
        state = read_arrays(output, chain[-1], dense)
        read_recent_rows(output, chain, recent := RecentRows(chain[-1].spec))
        state["recent"] = recent.newest(len(recent))
        tables = tables_for(chain[-1].spec, chain[-1].spec.tables)
        load_rows(output, chain, tables)
        for group, table in zip(tables.layout.groups, tables, strict=True):
            columns = {name: table.records[name] for name in table.row_type.names}
            for number in group.tables:
                own = np.flatnonzero(columns["table"] == number)
                own = own[np.argsort(columns["id"][own])]
                name = tables.layout.names[number] or "pairs"
                state |= {f"{name}/{key}": each[own] for key, each in columns.items() if key != "table"}
        return state

    @property
    def serves_a_program(self):
        base = read_chain(self.output, self.records[-1].dump)[0]
        return any(info.name == "program.json" for info in base.files)

    def predictions(self):
        output = self.output
        folders = [f"predictions/{day}" for day in output.list("predictions")]
        folders = [f"{day}/{number}" for day in folders for number in output.list(day)]
        files = [f"{folder}/{name}" for folder in folders for name in output.list(folder)]
        tables = [pq.read_table(pa.BufferReader(output.read(name))) for name in files]
        columns = pa.concat_tables(tables).to_pydict()
        rows = np.array(columns["row"], int)
        return {name: np.array(values, float)[np.argsort(rows)] for name, values in columns.items()}

    def assert_each_row_trained_once(self):
        state = self.state()
        for feature in FEATURES:
            shows, clicks = Counter(), Counter()
            for columns in self.files.values():
                for cell, click in zip(columns[feature], columns["click"], strict=True):
                    ids = [int(each) for each in str(cell).split("|") if each]
                    shows.update(ids)
                    clicks.update(ids * click)
            ids = state[f"{feature}/id"].tolist()
            assert dict(zip(ids, state[f"{feature}/shows"].tolist(), strict=True)) == shows
            assert state[f"{feature}/clicks"].tolist() == [clicks[each] for each in ids]
        rows = sorted(row for columns in self.files.values() for row in columns["row"])
        assert sum(self.passes("rows")) == len(rows)
        if self.settings.get("passes.save_predictions"):
            assert self.predictions()["row"].tolist() == rows


def assert_identical(one, other):
    assert one.keys() == other.keys()
    for name in one:
        assert one[name].tobytes() == other[name].tobytes(), name
