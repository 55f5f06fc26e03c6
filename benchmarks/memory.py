"""The section `storage` of run.py: what keys cost in memory, in a save, in 16 bits and on disk."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import peers
import xxhash
from live_job import WORK, LiveJob, Settings, slots
from turns import Figures, Line, medians

from ps_trainer.store.donefile import Donefile
from ps_trainer.store.output import Output
from ps_trainer.store.rows import load_rows, tables_for
from ps_trainer.store.snapshot import read_chain, read_weights
from ps_trainer.table.shard import Tables

HIDDEN = (64,)
SMALL_NET = {"model.args": {"hidden": HIDDEN}}
NO_STATS = {"embedding.stats": []}  # the work that Paddle does
CHECKPOINT, DUMP = {"passes.checkpoint_every": 1}, {"passes.dump_every": 1}


def storage(repeats: int) -> Iterator[Line]:
    found = medians(
        repeats,
        paddle=partial(peers.paddle, HIDDEN, checkpoint=True),
        saved=save_and_load,
        paused=pause_for_a_save,
        stats=partial(one_pass, {}),
        single=partial(one_pass, NO_STATS | DUMP),
        half=partial(one_pass, NO_STATS | DUMP | {"embedding.dtype": "float16"}),
    )
    paddle, saved, paused, stats, single, half = found.values()
    yield "2.7 million keys", "Ours", "Peer", "Ratio"
    for name, own in (("", stats), (" without stats", single), (" without stats, in 16 bits", half)):
        per_key = own["bytes_per_key"], paddle["server_bytes_per_key"]
        yield _line(f"Server memory per key{name}, bytes", *per_key, "Paddle")
    aucs = half["auc"], single["auc"]
    yield "Held-out AUC in 16 bits", f"{aucs[0]:.4f}", f"{aucs[1]:.4f}, float32", f"{aucs[0] - aucs[1]:+.4f}"
    yield _line("Rows a second in 16 bits", half["rows_per_second"], single["rows_per_second"], "float32")
    yield _line(
        "Saving a full checkpoint, with fsync, seconds", saved["save"], paddle["save_seconds"], "Paddle"
    )
    yield _line("Loading it, seconds", saved["load"], paddle["load_seconds"], "Paddle")
    yield _line("Pause for it and a dump, seconds", paused["pause"], saved["write"], "writing it alone")
    yield from beyond_memory(repeats, saved["table_mb"] // 4)


def beyond_memory(repeats: int, memory_mb: float) -> Iterator[Line]:
    capped = {"embedding.memory_mb": int(memory_mb), "embedding.spill_path": str(WORK)}
    plain, spilled = medians(
        repeats,
        plain=partial(one_pass, CHECKPOINT | DUMP),
        spilled=partial(one_pass, CHECKPOINT | DUMP | capped),
    ).values()
    speeds = spilled["rows_per_second"], plain["rows_per_second"]
    yield _line("Rows a second at four times `memory_mb`", *speeds, "in memory")
    yield _line("Its server's peak over idle, saves included, MB", spilled["peak_mb"], memory_mb, "the cap")
    sync = {"train.strategy": "sync"}
    same = weights_digest(sync | capped) == weights_digest(sync)
    yield "Its weights under `sync`", "the same bits" if same else "DIFFERENT", "in memory", ""


def one_pass(settings: Settings) -> Figures:
    """Memory is the server's resident size beyond that of the job that has started up and waits."""
    with LiveJob(slots() | SMALL_NET | settings) as job:
        job.start()
        job.wait()
        (server,) = job.roles("server")
        idle = server.memory_info().rss
        summary = job.train(datasets.training_rows())
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) * 1024
        figures = {
            "rows_per_second": summary["rows"] / summary["train_seconds"],
            "bytes_per_key": (summary["memory_bytes"] - idle) / summary["keys"],
            "peak_mb": (peak - idle) / 2**20,
        }
        if summary["published"] and not summary["checkpointed"]:
            figures["auc"] = job.evaluate(datasets.criteo_like() / "test")["auc"]
        return figures


def save_and_load() -> Figures:
    """A checkpoint that is written while the job has nothing else to do."""
    with LiveJob(slots() | SMALL_NET | CHECKPOINT) as job:
        job.start()
        summary = job.train(datasets.training_rows())
        job.kill()
        job.start()
        job.wait()
        return {
            "save": summary["save_seconds"] + summary["write_seconds"],
            "write": summary["write_seconds"],
            "load": float(re.findall(r"keys in ([\d.]+) s", job.console.read_text())[0]),
            "table_mb": _load(job)[0].nbytes / 2**20,
        }


def pause_for_a_save() -> Figures:
    """The second pass is saved while the third trains, and any wait of the third for that counts too."""
    with LiveJob(slots() | SMALL_NET | {"passes.checkpoint_every": 2, "passes.dump_every": 2}) as job:
        job.add_pass()
        for _ in range(2):
            job.add_pass(*sorted(datasets.training_rows().glob("part*")))
        job.start()
        job.wait()
        return {"pause": sum(summary["save_seconds"] for summary in job.passes())}


def weights_digest(settings: Settings) -> str:
    with LiveJob(slots() | SMALL_NET | CHECKPOINT | settings) as job:
        job.start()
        job.train(datasets.training_rows())
        (table,), dense = _load(job)
    records, digest = table.records, xxhash.xxh3_128()
    order = np.lexsort((records["id"], records["table"]))
    for array in (*(records[name][order] for name in records.dtype.names), *map(dense.get, sorted(dense))):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _load(job: LiveJob) -> tuple[Tables, dict[str, np.ndarray]]:
    output = Output(job.output)
    chain = read_chain(output, Donefile(output).last.checkpoint)
    tables = tables_for(chain[-1].spec, chain[-1].spec.tables)
    load_rows(output, chain, tables)
    return tables, read_weights(output, chain[-1])


def _line(name: str, own: float, peer: float, peer_name: str) -> Line:
    own_text, peer_text = (f"{each:,.0f}" if each >= 1000 else f"{each:.3g}" for each in (own, peer))
    return name, own_text, f"{peer_text}, {peer_name}", f"{own / peer:.2f}"
