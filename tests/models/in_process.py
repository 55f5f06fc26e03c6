"""Configs, random inputs, and a trainer with a plain embedding table, for testing models without a job."""

from pathlib import Path
from textwrap import dedent
from typing import Any

import numpy as np

from ps_trainer.config import Config
from ps_trainer.data.rows import Rows
from ps_trainer.models.build import build_model
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Schema
from ps_trainer.models.network import Gradients, Network, StepOptions
from ps_trainer.models.optimizer import FlatOptimizer

HISTORY = {"name": "history", "separator": "|", "sequence": 4, "table": "item"}
CHAIN = ["click", {"name": "buy", "given": "click"}]
# What the other models need is in their own tests.
OF_ONE_LABEL = [name for name in BUILT_IN if name not in ("esmm", "two_tower")]

Inputs = tuple[Rows, np.ndarray, np.ndarray, np.ndarray]


def configure(
    name: str = "wide_deep", args: dict | None = None, train: dict | None = None, **data: Any
) -> Config:
    data = {"path": "data", "label": "click", "dense": ["price", "age"], "sparse": ["user", "item"], **data}
    model = {"name": name, "args": args or {}}
    return Config(output="output", passes={"days": "20240101+1"}, data=data, model=model, train=train or {})


def write_model_file(folder: Path, code: str, name: str = "model.py") -> str:
    """Gives the `model.name` of its class Net."""
    (folder / name).write_text("import torch\nfrom torch import nn\n" + dedent(code))
    return f"{folder / name}:Net"


def rows_of(labels: np.ndarray, dense: np.ndarray, weights: np.ndarray | None = None) -> Rows:
    labels = (labels[:, None] if labels.ndim == 1 else labels).astype(np.float32)
    return Rows(
        labels, dense.astype(np.float32), np.empty(0, np.uint64), np.zeros(1, np.int64), weights=weights
    )


def random_inputs(config: Config, count: int, seed: int = 0) -> Inputs:
    schema, random = Schema.of(config.spec), np.random.default_rng(seed)
    rows = rows_of(
        random.random((count, len(schema.labels))) < 0.4, random.normal(size=(count, schema.dense_size))
    )
    rows.ids = np.arange(count * len(schema.sparse_dims), dtype=np.uint64)
    rows.offsets = np.arange(len(rows.ids) + 1)
    embeddings = random.normal(scale=0.3, size=(count, schema.width)).astype(np.float32)
    lengths = random.integers(0, 5, (count, len(schema.sequences)), np.int32)
    return rows, embeddings, lengths, random.random((count, schema.stats_size), np.float32)


def network_of(config: Config) -> Network:
    return Network(config, build_model(config.spec, scale_labels=config.train.scale_labels))


def options_of(network: Network, freeze: tuple[str, ...] = ()) -> StepOptions:
    return StepOptions(tuple(network.state.trainable(freeze).tolist()), "")


def learn(network: Network, inputs: Inputs, seed: int = 0, freeze: tuple[str, ...] = ()) -> Gradients:
    return network.learn(*inputs, seed=seed, options=options_of(network, freeze))


class Trainer:
    """Trains one table of small whole-number ids, without stats. An id is zeros until its first update."""

    LR, INITIAL_SUM = 0.15, 0.3  # of the table's Adagrad

    def __init__(self, config: Config, ids: int, batch_size: int) -> None:
        """The network is told the batch size so that it replays, which is faster."""
        train = config.train.model_copy(update={"batch_size": batch_size})
        self._config = config = config.model_copy(update={"train": train})
        self.network = network_of(config)
        state = self.network.state
        self._optimizer = FlatOptimizer(config.train.optimizer, state.offsets, 0, len(state.weights))
        self._table = np.zeros((ids, config.embedding.dim), np.float32)
        self._initial = np.random.default_rng(0).uniform(-0.01, 0.01, self._table.shape)
        self._squares = np.full((ids, 1), self.INITIAL_SUM)

    def train(self, labels: np.ndarray, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Gives each row's scores from before it was trained on. Sequences are full."""
        schema = Schema.of(self._config.spec)
        full = np.array(list(schema.sequences.values()), np.int32)
        scores, batch_size, options = [], self._config.train.batch_size, options_of(self.network)
        for start in range(0, len(labels), batch_size):
            part = slice(start, start + batch_size)
            rows = rows_of(labels[part], dense[part])
            embeddings = self._table[ids[part]].reshape(len(rows), -1)
            lengths, stats = (
                np.tile(full, (len(rows), 1)),
                np.zeros((len(rows), schema.stats_size), np.float32),
            )
            gradients = self.network.learn(rows, embeddings, lengths, stats, seed=start, options=options)
            weights, lr = self.network.state.weights.numpy(), self._config.train.optimizer.lr
            self._optimizer.step(weights, gradients.dense.numpy() / len(rows), gradients.used, lr)
            self._push(ids[part].ravel(), gradients.embeddings)
            scores.append(gradients.scores)
        return np.concatenate(scores)

    def _push(self, ids: np.ndarray, gradients: np.ndarray) -> None:
        summed = np.zeros_like(self._table)
        np.add.at(summed, ids, gradients.reshape(len(ids), summed.shape[1]))
        self._table[ids] += self._initial[ids]
        self._initial[ids] = 0
        self._squares += np.square(summed).mean(1, keepdims=True)
        self._table -= self.LR * summed / np.sqrt(self._squares)
