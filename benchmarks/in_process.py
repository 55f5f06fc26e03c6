"""Trains the benchmark's rows in one process, without a server, and prints the figures as one JSON line.

    python in_process.py DIR torchrec [--hidden 400 400 400] [--device cuda] [--bf16]
    python in_process.py DIR torch ...

These rivals get every advantage: the rows are parsed and on the device before the clock starts, ids are
hashed into fixed tables, and there are no metrics. The tables are TorchRec's, or one of plain PyTorch.
FBGEMM needs a dim that 4 divides, so it is 8 and not 9.
"""

import argparse
import json
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from paddle_ps import auc
from torch import Tensor, nn

BATCH, DIM, KEYS, SLOTS, TABLE_LR = 512, 8, 400_000, 26, 0.05

Lookup = Callable[[Tensor], Tensor]  # from ids [slots, rows] to embeddings [rows, slots * dim]


def read(folder: Path, device: str) -> list[Tensor]:
    """The labels, the dense values and the ids. They are parsed once, and kept beside the folder."""
    if not (parsed := folder.with_suffix(".pt")).exists():
        rows = pd.concat(pd.read_csv(file, sep=" ", header=None) for file in sorted(folder.rglob("part-*")))
        labels, dense = (torch.tensor(rows.iloc[:, at].to_numpy(np.float32)) for at in (1, slice(3, 16)))
        ids = torch.tensor((rows.iloc[:, 17::2].to_numpy(np.uint64) % KEYS).astype(np.int64))
        torch.save([each.contiguous() for each in (labels, dense, ids)], parsed)
    return torch.load(parsed, device)


def torchrec_tables(device: str) -> Lookup:
    import torchrec
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    store, names = torch.distributed.HashStore(), [f"C{number}" for number in range(SLOTS)]
    torch.distributed.init_process_group(
        "gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1
    )
    tables = [
        torchrec.EmbeddingBagConfig(name=name, embedding_dim=DIM, num_embeddings=KEYS, feature_names=[name])
        for name in names
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": TABLE_LR})
    sharded = torchrec.distributed.DistributedModelParallel(bags, device=torch.device(device))

    def look_up(ids: Tensor) -> Tensor:
        lengths = torch.ones(ids.numel(), dtype=torch.int32, device=device)
        return sharded(torchrec.KeyedJaggedTensor(keys=names, values=ids.flatten(), lengths=lengths)).values()

    return look_up


def torch_table(device: str) -> Lookup:
    """One table for all slots, with row-wise AdaGrad in the backward pass."""
    weights, squares = torch.zeros(SLOTS * KEYS, DIM, device=device), torch.zeros(SLOTS * KEYS, device=device)
    starts = KEYS * torch.arange(SLOTS, device=device)

    def look_up(ids: Tensor) -> Tensor:
        def step(gradient: Tensor) -> None:
            squares.index_add_(0, keys, gradient.square().mean(1))
            weights.index_add_(0, keys, gradient * (squares[keys, None] + 1e-12).rsqrt(), alpha=-TABLE_LR / 4)

        found = weights[keys := (ids.T + starts).flatten()].requires_grad_()
        found.register_hook(step)
        return found.view(-1, SLOTS * DIM)

    return look_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", choices=["torchrec", "torch"])
    parser.add_argument("--hidden", type=int, nargs="+", default=[64])
    parser.add_argument("--batches", type=int, help="to train on; by default all")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    device, sizes = options.device, [13 + DIM * SLOTS, *options.hidden]
    look_up = {"torchrec": torchrec_tables, "torch": torch_table}[options.tables](device)
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Linear(sizes[-1], 1)).to(device)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)

    def batches(folder: str) -> list[tuple[Tensor, Tensor, Tensor]]:
        columns = (each.split(BATCH) for each in read(options.data / folder, device))
        return [(labels, dense, ids.T.contiguous()) for labels, dense, ids in zip(*columns, strict=True)]

    def logits(dense: Tensor, ids: Tensor) -> Tensor:
        embeddings = look_up(ids)
        with torch.autocast(device, torch.bfloat16, enabled=options.bf16):
            deep = net(torch.cat([dense, embeddings], 1))
        return deep.squeeze(1) + embeddings[:, ::DIM].sum(1)

    training, test = batches("train")[: options.batches], batches("test")
    logits(*test[0][1:])  # loads the libraries
    started = time.perf_counter()
    for labels, *inputs in training:
        optimizer.zero_grad()
        (loss := nn.functional.binary_cross_entropy_with_logits(logits(*inputs), labels)).backward()
        optimizer.step()
    loss.item()  # waits for a GPU
    rate = sum(len(labels) for labels, *_ in training) / (time.perf_counter() - started)
    scores = torch.cat([logits(*inputs).detach() for _, *inputs in test]).cpu().numpy()
    labels = torch.cat([labels for labels, *_ in test]).cpu().numpy()
    print(json.dumps({"rows_per_second": rate, "auc": auc(labels, scores)}))


if __name__ == "__main__":
    main()
