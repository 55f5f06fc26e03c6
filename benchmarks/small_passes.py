"""What rehearsal, the average and the pairs cost and gain when passes are small.

    python benchmarks/small_passes.py

Each line trains the same passes of the speed benchmark's rows twice: with the defaults, and with those three
turned off. Time is the CPU time of the job's processes, which includes each pass's dump. Memory is the
server's growth from the second pass on, by when it has loaded what a first save needs.
"""

import fileinput
from itertools import islice

import datasets
from live_job import LiveJob, Settings, slots

PLAIN = {
    "train.rehearse": False,
    "train.average_steps": 1,
    "train.optimizer.lr": 0.001,
    "embedding.pairs": [],
}
SMALL, LARGE = [64], [400, 400, 400]
# The features, the net, the rows of a pass, and the passes.
CASES = (
    (7, SMALL, 100, 100),
    (7, SMALL, 2000, 40),
    (26, SMALL, 2000, 40),
    (26, SMALL, 40_000, 8),
    (26, LARGE, 5000, 8),
)


def measure(settings: Settings, rows: int, passes: int) -> tuple[float, float, float]:
    """The CPU milliseconds of a pass in the second half, the server's growth in MB, and held-out AUC."""
    files = sorted(datasets.training_rows().glob("part*"))
    with LiveJob(settings) as job, fileinput.input(files) as lines:
        job.start()
        seconds = []
        for _ in range(2):
            for _ in range(passes // 2):
                job.add_pass(text="".join(islice(lines, rows)))
            job.wait()
            seconds.append(job.cpu_seconds("server") + job.cpu_seconds("worker"))
        _, second, *_, last = (each["memory_bytes"] for each in job.passes())
        megabytes, auc = (last - second) / 1e6, job.evaluate(datasets.criteo_like() / "test")["auc"]
    return (seconds[1] - seconds[0]) / (passes // 2) * 1e3, megabytes, auc


if __name__ == "__main__":
    print("| Features | Net | Passes | CPU ms a pass | Off | MB grown | Off | Held-out AUC | Off |")
    for features, hidden, rows, passes in CASES:
        settings = slots() | {"data.sparse": slots(features)["data.sparse"], "model.args": {"hidden": hidden}}
        on, off = (measure(settings | {"passes.dump_every": 1} | each, rows, passes) for each in ({}, PLAIN))
        cells = [f"{each[at]:{form}}" for at, form in enumerate((",.0f", ".0f", ".4f")) for each in (on, off)]
        net = "small" if hidden == SMALL else "large"
        print(f"| {features} | {net} | {passes} of {rows:,} rows | {' | '.join(cells)} |", flush=True)
