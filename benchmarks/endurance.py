"""Whether a job stays the same size over a long run.

    python benchmarks/endurance.py [week] [churn] [records]

week: 10,080 passes of one minute, under the default settings.
churn: 30 days of ever-new ids.
records: a donefile of 100,000.
"""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from live_job import COMMAND, LiveJob
from msgspec import structs

from ps_trainer.clock import MINUTES_PER_DAY, Pass
from ps_trainer.store.donefile import Donefile
from ps_trainer.store.history import History
from ps_trainer.store.output import Output
from ps_trainer.store.record import format_line

SETTINGS = {
    "data.sparse": ["user", "item"],
    "passes.checkpoint_every": None,
    "passes.dump_every": 1,
}


def rows(rng: np.random.Generator, count: int, users: int = 2**62) -> str:
    """By default every user is new."""
    item, user = rng.integers(0, 1000, count), rng.integers(0, users, count)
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


def week(days: int = 7) -> None:
    """Each day is fed at once. Its 400 rows a minute fill the memory for rehearsal in 6 hours, and the table
    of pairs in 2 days.
    """
    rng = np.random.default_rng(0)
    head = "Day", "ms a pass", "CPU ms", "kB written", "Server MB", "Worker MB", "Threads", "Descriptors"
    row(*head, "Dumps MB", "Checkpoints MB", "Donefile, metrics and logs MB")
    with LiveJob(SETTINGS | {"passes.minutes": 1}) as job:
        job.start()
        job.wait()
        (server,), workers = job.roles("server"), job.roles("worker")
        everybody = [server.parent(), server, *workers]
        for day in range(1, days + 1):
            texts = [rows(rng, 400, users=20_000) for _ in range(MINUTES_PER_DAY)]
            before = usage(everybody)
            for text in texts:
                job.add_pass(text=text)
            job.wait()
            row(
                day,
                *(f"{each:,.0f}" for each in (usage(everybody) - before) / MINUTES_PER_DAY),
                *(f"{process.memory_info().rss / 1e6:.0f}" for process in (server, workers[0])),
                sum(process.num_threads() for process in everybody),
                sum(process.num_fds() for process in everybody),
                megabytes(job.output, "inference"),
                megabytes(job.output, "checkpoints"),
                megabytes(job.output, "donefile.txt", "metrics", "logs"),
            )


def usage(processes: list[psutil.Process]) -> np.ndarray:
    """The clock and their CPU time in ms, and the kB that they have written to the disk."""
    cpu = sum(sum(process.cpu_times()[:2]) for process in processes)
    written = sum(process.io_counters().write_bytes for process in processes)
    return np.array([1e3 * time.perf_counter(), 1e3 * cpu, written / 1e3])


def churn() -> None:
    rng = np.random.default_rng(0)
    row("Day", "Keys", "Evicted", "Server MB")
    with LiveJob(SETTINGS | {"passes.minutes": 1440, "embedding.expire_days": 3}) as job:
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
                refs = {
                    name: structs.replace(getattr(last, name), pass_=past) for name in ("checkpoint", "dump")
                }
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
    for name in sys.argv[1:] or ("week", "churn", "records"):
        {"week": week, "churn": churn, "records": records}[name]()
        print()
