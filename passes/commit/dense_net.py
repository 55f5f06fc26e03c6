"""Converts the dense net between the servers' flat slices and a snapshot's named arrays."""

from functools import cached_property

import numpy as np
import torch

from ps_trainer.arrays import Arrays
from ps_trainer.config import Config
from ps_trainer.models.build import build_model
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.dense import DenseState
from ps_trainer.models.optimizer import FlatOptimizer
from ps_trainer.store.models import ModelFiles, describe_model
from ps_trainer.store.snapshot import WEIGHTS
from ps_trainer.wire.messages import DenseSlice
from ps_trainer.wire.routing import dense_slices

STATE, STEPS = "optimizer/state/", "optimizer/steps/"


class DenseNet:
    def __init__(self, config: Config) -> None:
        self._config, self._model = config, build_model(config.spec, scale_labels=config.train.scale_labels)
        self.state = DenseState(self._model)
        self.offsets = self.state.offsets
        self.initial = self.state.state_dict()
        self._places = dict(zip(self.state.names, map(slice, self.offsets, self.offsets[1:]), strict=True))

    @cached_property
    def files(self) -> ModelFiles:
        """The model's program and source, for serving. Tracing the model takes seconds."""
        return describe_model(self._config.spec, self._model)

    def try_export(self) -> None:
        """Warns at the start if a user's model cannot be exported. A built-in one is traced when saved."""
        if self._config.model.name not in BUILT_IN:
            _ = self.files

    def to_flat(self, arrays: Arrays) -> DenseSlice:
        """Weights and optimizer state that `arrays` lacks get their initial values."""
        named = {name: arrays.get(WEIGHTS + name, fresh) for name, fresh in self.initial.items()}
        self._model.load_state_dict({name: torch.tensor(array) for name, array in named.items()})
        weights, buffers = self.state.weights.numpy(), self.state.buffers()
        optimizer = FlatOptimizer(self._config.train.optimizer, self.offsets, 0, len(weights))
        for number, (name, place) in enumerate(self._places.items()):
            if STATE + name in arrays:
                optimizer.state[:, place] = arrays[STATE + name]
                optimizer.steps[number] = arrays[STEPS + name][0]
        return DenseSlice(weights, buffers, optimizer.state, optimizer.steps)

    def to_arrays(self, slices: list[DenseSlice]) -> tuple[Arrays, Arrays]:
        """Returns the weights and the optimizer's state."""
        self.state.load(np.concatenate([each.weights for each in slices]), slices[0].buffers)
        weights = {WEIGHTS + name: array for name, array in self.state.state_dict().items()}
        state, optimizer = np.concatenate([each.state for each in slices], axis=1), {}
        for number, (name, place) in enumerate(self._places.items()):
            optimizer[STATE + name] = np.ascontiguousarray(state[:, place])
            optimizer[STEPS + name] = slices[0].steps[number : number + 1].copy()
        return weights, optimizer


def cut(whole: DenseSlice, servers: int) -> list[DenseSlice]:
    weights, buffers, state, steps = whole
    return [
        DenseSlice(weights[own], buffers[:0] if server else buffers, state[:, own], steps)
        for server, own in enumerate(dense_slices(len(weights), servers))
    ]
