"""Measures speed and memory beside their peers, and prints the tables of docs/performance.md.

    python benchmarks/run.py [--repeats 3] [SECTION ...]

Ours and the peer take turns, and each figure is the median of the repeats. The peers are installed under
.work/, and PaddlePaddle runs in a network namespace, which needs root and iproute2.
"""

import argparse
import inspect
import re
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
CLUSTERS = ((1, 2), (4, 2), (16, 2), (1, 8), (16, 16))  # servers and workers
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


def _beside_peers(title: str, found: dict[str, Figures]) -> Iterator[Line]:
    """The peers' names start with Paddle and TorchRec."""
    rates = {name: figures["rows_per_second"] for name, figures in found.items()}
    rivals = {
        peer: next(rates[name] for name in rates if name.startswith(peer)) for peer in ("Paddle", "TorchRec")
    }
    yield title, "Rows a second", *(f"Over {peer}" for peer in rivals), "Held-out AUC"
    for name, rate in rates.items():
        yield (
            name,
            f"{rate:,.0f}",
            *(f"{rate / each:.2f}" for each in rivals.values()),
            f"{found[name]['auc']:.4f}",
        )


def _peers(hidden: tuple[int, ...]) -> dict[str, Callable[[], Figures]]:
    return {
        f"Paddle, {peers.best_paddle_threads(hidden)} threads": partial(peers.paddle, hidden),
        f"TorchRec, `{' '.join(peers.best_torchrec_options(hidden))}`": partial(peers.torchrec, hidden),
    }


def _own_model(norm: str = "Standardize") -> str:
    """A user's file with the layers of `wide_deep`, which declares nothing."""
    source = Path(inspect.getfile(BUILT_IN["wide_deep"])).read_text().replace("replayable = True", "")
    file = WORK.resolve() / f"with_{norm.rpartition('.')[2]}.py"
    file.write_text(source.replace("= Standardize(", f"= {norm}("))
    return f"{file}:WideDeep"


def small(repeats: int) -> Iterator[Line]:
    rivals = _peers(SMALL)
    changes = {
        "All defaults": {},
        "Without stats, which is the work that Paddle does": NO_STATS,
        "The same with a model file that declares nothing": NO_STATS | {"model.name": _own_model()},
        "`sync`, without stats": NO_STATS | {"train.strategy": "sync"},
    }
    contestants = {name: ours(SMALL, settings) for name, settings in changes.items()}
    return _beside_peers("Small net", medians(repeats, **rivals, **contestants))


def large(repeats: int) -> Iterator[Line]:
    changes = {
        "All defaults": {},
        "Without stats": NO_STATS,
        "The same in `fp32`, as on a processor without bf16": NO_STATS | {"train.precision": "fp32"},
    }
    contestants = {name: ours(LARGE, settings) for name, settings in changes.items()}
    return _beside_peers("Large net", medians(repeats, **_peers(LARGE), **contestants))


def strategies(repeats: int) -> Iterator[Line]:
    changes = {
        **{f"`{name}`": {"train.strategy": name} for name in STRATEGIES},
        "`async` on `zmq`": {"cluster.transport": "zmq"},
        "`sync` on `zmq`": {"cluster.transport": "zmq", "train.strategy": "sync"},
        "`async` with one push a batch": {"train.merge_steps": 1},
        "`async` in `fp32`": {"train.precision": "fp32"},
        "`async`, a model file with BatchNorm": {"model.name": _own_model("nn.BatchNorm1d")},
    }
    found = medians(repeats, **{name: ours(SMALL, NO_STATS | each) for name, each in changes.items()})
    yield "Small net, without stats", "Rows a second over `async`", "Held-out AUC", "Bytes sent per row"
    for name, own in found.items():
        ratio = own["rows_per_second"] / found["`async`"]["rows_per_second"]
        yield name, f"{ratio:.2f}", f"{own['auc']:.4f}", f"{own['bytes_per_row']:,.0f}"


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


def sizing(repeats: int) -> Iterator[Line]:
    clusters = {f"{s} | {w}": {"cluster.servers": s, "cluster.workers": w} for s, w in CLUSTERS}
    found = medians(repeats, **{name: ours(SMALL, settings) for name, settings in clusters.items()})
    first = next(iter(found.values()))
    yield (
        "Servers",
        "Workers",
        "Servers' CPU",
        "Over the first line",
        "Workers' CPU",
        "Bytes per row",
        "Held-out AUC",
    )
    for name, own in found.items():
        cpu = (f"{each:.2f}" for each in (own["server"], own["server"] / first["server"], own["worker"]))
        yield name, *cpu, f"{own['bytes_per_row']:,.0f}", f"{own['auc']:.4f}"


SECTIONS = {
    section.__name__: section
    for section in (small, large, strategies, merging, collective, storage, scale, latency, calls, sizing)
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
