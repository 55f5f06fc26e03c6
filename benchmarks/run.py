"""Measures speed and memory beside their peers, and prints the tables of docs/performance.md.

    python benchmarks/run.py [--repeats 3] [SECTION ...]

Ours and the peer take turns, and each figure is the median of the repeats. PaddlePaddle is installed under
.work/ and runs in a network namespace, which needs root and iproute2.
"""

import argparse
import inspect
import re
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import datasets
import peers
from live_job import WORK, LiveJob, Settings, slots
from memory import storage
from turns import Figures, Line, medians

from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.strategies import STRATEGIES

SMALL, LARGE, HUGE = (64,), (400, 400, 400), (2048, 2304, 2048)  # the last has 10 million weights
CLUSTERS = ((1, 1), (1, 2), (1, 4), (1, 8), (2, 2), (2, 8), (4, 2), (4, 8))
NO_STATS = {"embedding.stats": []}  # the work that Paddle does


def one_pass(settings: Settings, rows: Path | None = None, before: Path | None = None) -> Figures:
    """Trains a pass of text in a job that has started up and waits for it, as Paddle's has."""
    with LiveJob(slots() | settings) as job:
        job.start()
        job.wait()
        (server, *_), empty = job.roles("server"), job.roles("server")[0].memory_info().rss
        if before:
            job.train(before)
        cpu = {role: job.cpu_seconds(role) for role in ("server", "worker")}
        summary = job.train(rows or datasets.training_rows())
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) * 1024
        figures = {
            "rows_per_second": summary["rows"] / summary["train_seconds"],
            "server_bytes_per_key": (summary["memory_bytes"] - empty) / summary["keys"],
            "peak_over_final": (peak - empty) / (summary["memory_bytes"] - empty),
            "keys": summary["keys"],
            "bytes_per_row": summary["bytes_sent"] / summary["rows"],
            **{role: (job.cpu_seconds(role) - cpu[role]) / summary["rows"] * 1e6 for role in cpu},
        }
        if summary["published"]:
            figures["auc"] = job.evaluate(datasets.criteo_like() / "test")["auc"]
        return figures


def ours(hidden: tuple[int, ...], settings: Settings) -> Callable[[], Figures]:
    return partial(one_pass, {"model.args": {"hidden": hidden}, "passes.dump_every": 1} | settings)


def _against(name: str, own: Figures, peer: Figures) -> Line:
    rate, peer_rate = own["rows_per_second"], peer["rows_per_second"]
    sent = f"{own['bytes_per_row']:,.0f}" if "bytes_per_row" in own else ""
    return name, f"{rate:,.0f}", f"{rate / peer_rate:.2f}", f"{own['auc']:.4f}", sent


def small(repeats: int) -> Iterator[Line]:
    WORK.mkdir(exist_ok=True)
    copy = shutil.copy(inspect.getfile(BUILT_IN["wide_deep"]), WORK / "own_model.py")
    changes = {
        "`async`": NO_STATS,
        "A copy of `wide_deep` as a user's file": NO_STATS
        | {"model.name": f"{Path(copy).resolve()}:WideDeep"},
        "`deepfm`": NO_STATS | {"model.name": "deepfm"},
        "With stats, which is all defaults": {},
        "One push a batch": NO_STATS | {"train.merge_steps": 1},
        "Without replay": NO_STATS | {"train.replay": False},
        **{f"`{name}`": NO_STATS | {"train.strategy": name} for name in STRATEGIES if name != "async"},
    }
    for name in ("`async`", "With stats, which is all defaults", "One push a batch", "`sync`"):
        changes[f"{name}, on `zmq`"] = changes[name] | {"cluster.transport": "zmq"}
    contestants = {name: ours(SMALL, settings) for name, settings in changes.items()}
    found = medians(repeats, paddle=lambda: peers.paddle(SMALL), **contestants)
    yield "Small net", "Rows a second", "Over Paddle", "Held-out AUC", "Bytes sent per row"
    yield _against(f"Paddle, {peers.best_paddle_threads(SMALL)} threads", found["paddle"], found["paddle"])
    yield from (_against(name, found[name], found["paddle"]) for name in contestants)


def merging(repeats: int) -> Iterator[Line]:
    yield "Model", "Held-out AUC", "With one push a batch", "Difference", "Speed over that"
    for name in (name for name in BUILT_IN if name not in ("esmm", "two_tower")):  # those need other data
        settings = {"model.name": name, "passes.dump_every": 1}
        if name == "din":  # it needs a history that shares the table of another feature
            history = {"name": "history", "column": "C1", "sequence": 2, "table": "C0"}
            settings["data.sparse"] = [*slots()["data.sparse"], history]
        merged, single = medians(
            repeats,
            merged=partial(one_pass, settings),
            single=partial(one_pass, settings | {"train.merge_steps": 1}),
        ).values()
        aucs = f"{merged['auc']:.4f}", f"{single['auc']:.4f}", f"{merged['auc'] - single['auc']:+.4f}"
        yield f"`{name}`", *aucs, f"{merged['rows_per_second'] / single['rows_per_second']:.2f}"


def large(repeats: int) -> Iterator[Line]:
    found = medians(
        repeats,
        paddle=lambda: peers.paddle(LARGE),
        ours=ours(LARGE, NO_STATS),
        stats=ours(LARGE, {}),
        limit=lambda: {"rows_per_second": peers.dense_rows_per_second(LARGE)},
    )
    limit = found["limit"]["rows_per_second"]
    yield "Large net", "Rows a second", "Over Paddle", "Held-out AUC", "Bytes sent per row"
    yield _against(f"Paddle, {peers.best_paddle_threads(LARGE)} threads", found["paddle"], found["paddle"])
    yield _against("`async`", found["ours"], found["paddle"])
    yield _against("With stats", found["stats"], found["paddle"])
    share = found["ours"]["rows_per_second"] / limit
    yield f"The dense net alone; `async` reaches {share:.0%} of it", f"{limit:,.0f}", "", "", ""


def _first_files(count: int) -> Path:
    def link(folder: Path) -> None:
        for file in sorted(datasets.training_rows().glob("part*"))[:count]:
            (folder / file.name).symlink_to(file.resolve())

    return datasets.once(f"first-{count}-files", link)


def collective(repeats: int) -> Iterator[Line]:
    def run(hidden: tuple[int, ...], strategy: str) -> Callable[[], Figures]:
        settings = {"model.args": {"hidden": hidden}, "train.strategy": strategy, "passes.max_batches": 48}
        return partial(one_pass, settings | {"data.split_mb": 100}, _first_files(2))

    found = medians(repeats, sync=run(HUGE, "sync"), huge=run(HUGE, "collective"), small=run(SMALL, "sync"))
    yield "Strategy", "Dense weights", "Rows a second", "Bytes per row to and from the servers"
    for key, *names in (
        ("sync", "`sync`", "10 million"),
        ("huge", "`collective`", "10 million"),
        ("small", "`sync`", "28,000"),
    ):
        yield *names, f"{found[key]['rows_per_second']:,.0f}", f"{found[key]['bytes_per_row']:,.0f}"


def calls(repeats: int) -> Iterator[Line]:
    """With 4 rows in a push and next to no dense net, all that is left is what any call costs."""
    settings = {"model.name": "lr", "train.batch_size": 4, "train.merge_steps": 1, "passes.max_batches": 6000}
    runs = {
        name: partial(one_pass, settings | {"cluster.transport": name}, _first_files(2))
        for name in ("rpc", "zmq")
    }
    yield "Transport", "Server 0's CPU per step, ms", "The worker's"
    for name, found in medians(repeats, **runs).items():
        yield f"`{name}`", *(f"{found[role] * 4 / 1000:.2f}" for role in ("server", "worker"))


def scale(repeats: int) -> Iterator[Line]:
    found = medians(
        repeats,
        base=lambda: one_pass({}),
        wide=lambda: one_pass(slots(datasets.WIDE_SLOTS), datasets.wide()),
        big=lambda: one_pass({}, before=datasets.filler()),
    )
    yield "Shape", "Keys", "Nanoseconds per id", "Over the first", "Bytes per key", "Peak over final memory"
    base = 1e9 / (26 * found["base"]["rows_per_second"])
    for name, figures, ids in (
        ("26 slots of one id", found["base"], 26),
        ("300 slots of 3 ids", found["wide"], datasets.WIDE_SLOTS * datasets.WIDE_IDS_PER_SLOT),
        ("26 slots, ten times the keys", found["big"], 26),
    ):
        per_id = 1e9 / (ids * figures["rows_per_second"])
        memory = f"{figures['server_bytes_per_key']:.0f}", f"{figures['peak_over_final']:.2f}"
        yield name, f"{figures['keys']:,.0f}", f"{per_id:.0f}", f"{per_id / base:.2f}", *memory


def _tiny_passes(count: int, settings: Settings, first_rows: int = 0) -> Figures:
    """The median time from the end of one pass of five rows to the end of the next."""
    with (datasets.training_rows() / "part-00").open() as file:
        lines = file.readlines()
    with LiveJob(slots() | settings) as job:
        if first_rows > len(lines):
            job.add_pass(*datasets.training_rows().glob("part*"))
        elif first_rows:
            job.add_pass(text="".join(lines[:first_rows]))
        for number in range(count):
            job.add_pass(text="".join(lines[5 * number :][:5]))
        started = time.time()
        job.start()
        job.wait()
        passes = job.passes()
    ends = [summary["finished_at"] for summary in passes]
    gaps = [later - earlier for earlier, later in pairwise(ends)]
    return {"seconds": median(gaps), "first": ends[0] - started, "keys": passes[-1]["keys"]}


def latency(repeats: int) -> Iterator[Line]:
    committing = {"passes.checkpoint_every": 1, "passes.dump_every": 1}
    found = medians(
        repeats,
        call=lambda: {"seconds": peers.round_trip_seconds()},
        torch=lambda: {"seconds": peers.import_torch_seconds()},
        unsaved=lambda: _tiny_passes(1000, {}),
        little=lambda: _tiny_passes(20, committing, 2500),
        big=lambda: _tiny_passes(20, committing, 10**7),
    )
    call, torch, unsaved, little, big = (figures["seconds"] for figures in found.values())
    first = found["unsaved"]["first"]
    keys = [f"{found[name]['keys']:,.0f} keys" for name in ("little", "big")]
    yield "Fixed cost", "Ours", "Peer", "Ratio"
    for name, own, peer_name, peer in (
        ("A pass of five rows, nothing to save", unsaved, "an empty RPC round trip", call),
        (f"The same with a commit, at {keys[1]}", big, f"at {keys[0]}", little),
        ("From the command to the end of the first pass", first, "`import torch`", torch),
    ):
        yield name, f"{own * 1e3:,.1f} ms", f"{peer * 1e3:,.2f} ms, {peer_name}", f"{own / peer:.2f}"


def roles(_: int) -> Iterator[Line]:
    yield (
        "Servers",
        "Workers",
        "Server CPU s per million rows",
        "Worker CPU s per million rows",
        "Bytes per row",
    )
    for servers, workers in CLUSTERS:
        found = one_pass({"cluster.servers": servers, "cluster.workers": workers})
        yield (
            servers,
            workers,
            f"{found['server']:.2f}",
            f"{found['worker']:.2f}",
            f"{found['bytes_per_row']:,.0f}",
        )


SECTIONS = {
    section.__name__: section
    for section in (small, large, merging, collective, calls, storage, scale, latency, roles)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    for name in arguments.sections or SECTIONS:
        head, *lines = SECTIONS[name](arguments.repeats)
        for line in (head, ["---"] * len(head), *lines):
            print("|", " | ".join(map(str, line)), "|")
        print(flush=True)


if __name__ == "__main__":
    main()
