"""Measures training on one GPU, beside a rival in one process on the same card.

    python benchmarks/gpu.py [--tables torchrec]

With `--tables torchrec`, install TorchRec and FBGEMM's CUDA build first.
"""

import argparse

import peers
from run import LARGE, NO_STATS, SMALL, ours

from ps_trainer.strategies import STRATEGIES

GPU = NO_STATS | {"train.device": "cuda"}
CONTESTANTS = [
    ("`async`, on the CPU", NO_STATS),
    *((f"`{name}`", GPU | {"train.strategy": name}) for name in STRATEGIES if name != "collective"),
    ("`collective`, one worker", GPU | {"train.strategy": "collective", "cluster.workers": 1}),
    *((f"`async`, {name}", GPU | {"train.precision": name}) for name in ("bf16", "fp16")),
    ("`async`, 4 servers and 8 workers", GPU | {"cluster.servers": 4, "cluster.workers": 8}),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", choices=["torch", "torchrec"], default="torch")
    tables = parser.parse_args().tables
    for title, hidden, contestants in (("Small", SMALL, CONTESTANTS[:2]), ("Large", LARGE, CONTESTANTS)):
        rival = peers.in_process(tables, hidden, "--device", "cuda")
        print(f"\n| {title} net | Rows a second | Over the rival | Held-out AUC |\n|---|--:|--:|--:|")
        for name, settings in [(f"The rival, with the tables of {tables}", None), *contestants]:
            found = rival if settings is None else ours(hidden, settings)()
            rate, ratio = found["rows_per_second"], found["rows_per_second"] / rival["rows_per_second"]
            print(f"| {name} | {rate:,.0f} | {ratio:.2f} | {found['auc']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
