"""Whether a job stays the same size over a long run.

    python benchmarks/endurance.py [soak] [churn] [records]

soak: 10,080 passes, each with a commit. churn: 30 days of ever-new ids. records: a donefile of 100,000.
"""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from live_job import COMMAND, LiveJob

from ps_trainer.clock import Pass
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.output import Output
from ps_trainer.store.record import format_line

SETTINGS = {
    "data.sparse": ["user", "item"],
    "embedding.expire_days": 3,
    "passes.checkpoint_every": 1,
    "passes.dump_every": 1,
}


def rows(rng: np.random.Generator, count: int) -> str:
    """Every user is new."""
    item, user = rng.integers(0, 1000, count), rng.integers(0, 2**62, count)
    click = (rng.random(count) < 0.1 + 0.3 * (item % 2)).astype(int)
    return "click,user,item\n" + "".join(
        f"{a},{b},{c}\n" for a, b, c in np.column_stack([click, user, item]).tolist()
    )


def megabytes(folder: Path, *names: str) -> str:
    files = [
        file for name in names for file in (folder / name, *(folder / name).rglob("*")) if file.is_file()
    ]
    return f"{sum(file.stat().st_size for file in files) / 1e6:.1f}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def soak() -> None:
    rng, per_stretch = np.random.default_rng(0), 1440
    head = "Passes", "ms a pass", "Keys", "Server MB", "Worker MB", "Threads", "Descriptors", "Snapshots MB"
    row(*head, "Logs MB", "Donefile and metrics MB")
    with LiveJob(SETTINGS | {"passes.minutes": 10}) as job:
        job.start()
        for _ in range(7):
            for _ in range(per_stretch):
                job.add_pass(text=rows(rng, 40))
            job.wait()
            passes, (server,), workers = job.passes(per_stretch), job.roles("server"), job.roles("worker")
            everybody = [server.parent(), server, *workers]
            row(
                f"{job.fed:,}",
                f"{median(np.diff([each['finished_at'] for each in passes])) * 1e3:.1f}",
                f"{passes[-1]['keys']:,}",
                *(f"{process.memory_info().rss / 1e6:.1f}" for process in (server, workers[0])),
                sum(process.num_threads() for process in everybody),
                sum(process.num_fds() for process in everybody),
                megabytes(job.output, "checkpoints", "inference"),
                megabytes(job.output, "logs"),
                megabytes(job.output, "donefile.txt", "metrics"),
            )


def churn() -> None:
    rng = np.random.default_rng(0)
    row("Day", "Keys", "Evicted", "Server MB")
    with LiveJob(SETTINGS | {"passes.minutes": 1440}) as job:
        job.start()
        for day in range(1, 31):
            job.add_pass(text=rows(rng, 200_000))
            job.wait()
            if day in (1, 3, 5, 10, 20, 30):
                (last,) = job.passes(1)
                row(day, f"{last['keys']:,}", f"{last['evicted']:,}", f"{last['memory_bytes'] / 1e6:.0f}")


def records(count: int = 100_000) -> None:
    """Puts a made-up past of hourly commits before a real one."""
    row("Records", "Resume, s", "`status`, s")
    with LiveJob(SETTINGS | {"passes.minutes": 60}) as job:
        job.add_pass(text=rows(np.random.default_rng(0), 40))
        job.start()
        job.wait()
        output = Output(job.output)
        last, (summary,), history = Donefile(output).last, job.passes(), History(output)
        for total in (1, count):
            job.kill()
            lines = []
            for sequence in range(1, total):
                start = summary["start"] - 60 * (total - sequence)
                past = Pass(start, start + 60, 60)
                refs = {name: getattr(last, name)._replace(pass_=past) for name in ("checkpoint", "dump")}
                lines.append(replace(last, sequence=sequence, day=past.day, through=past, **refs))
                history.append(
                    summary | {"start": start, "end": past.end, "day": past.day, "pass": past.number}
                )
            lines.append(replace(last, sequence=total))
            output.write("donefile.txt", b"".join(format_line(each, output.url) + b"\n" for each in lines))
            started = time.perf_counter()
            job.start()
            job.wait()
            resumed = time.perf_counter()
            subprocess.run([*COMMAND, "status", job.output], check=True, stdout=subprocess.DEVNULL)
            row(f"{total:,}", f"{resumed - started:.1f}", f"{time.perf_counter() - resumed:.2f}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("soak", "churn", "records"):
        {"soak": soak, "churn": churn, "records": records}[name]()
        print()
