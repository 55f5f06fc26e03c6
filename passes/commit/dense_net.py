"""Converts the dense net between the servers' flat slices and a snapshot's named arrays."""

from functools import cached_property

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

STATE, STEPS = "optimizer/state/", "optimizer/steps/"
TRAINED = "trained/"  # the parameters that training goes on from; `WEIGHTS` are their moving average


class DenseNet:
    def __init__(self, config: Config) -> None:
        self._config, self.model = config, build_model(config.spec, scale_labels=config.train.scale_labels)
        self.state = DenseState(self.model)
        self.offsets = self.state.offsets
        self.initial = self.state.state_dict()
        self._places = dict(zip(self.state.names, map(slice, self.offsets, self.offsets[1:]), strict=True))

    @cached_property
    def files(self) -> ModelFiles:
        """The model's program and source, for serving. Tracing the model takes seconds."""
        return describe_model(self._config.spec, self.model)

    def try_export(self) -> None:
        """Warns at the start if a user's model cannot be exported. A built-in one is traced when saved."""
        if self._config.model.name not in BUILT_IN:
            _ = self.files

    def to_flat(self, arrays: Arrays) -> DenseSlice:
        """What `arrays` lacks gets its initial value, but a trained weight starts at the served one."""
        named = {name: arrays.get(WEIGHTS + name, fresh) for name, fresh in self.initial.items()}
        self.model.load_state_dict({name: torch.tensor(array) for name, array in named.items()})
        average, buffers = self.state.weights.numpy(), self.state.buffers()
        weights = average.copy()
        optimizer = FlatOptimizer(self._config.train.optimizer, self.offsets, 0, len(weights))
        for number, (name, place) in enumerate(self._places.items()):
            if TRAINED + name in arrays:
                weights[place] = arrays[TRAINED + name].ravel()
            if STATE + name in arrays:
                optimizer.state[:, place] = arrays[STATE + name]
                optimizer.steps[number] = arrays[STEPS + name][0]
        return DenseSlice(weights, buffers, optimizer.state, optimizer.steps, average)

    def to_arrays(self, whole: DenseSlice) -> tuple[Arrays, Arrays]:
        """Returns the served weights, and what else a checkpoint needs."""
        self.state.load(whole.average, whole.buffers)
        served = {WEIGHTS + name: array for name, array in self.state.state_dict().items()}
        for_training = {}
        for number, (name, place) in enumerate(self._places.items()):
            for_training[TRAINED + name] = whole.weights[place].reshape(self.initial[name].shape)
            for_training[STATE + name] = whole.state[:, place]
            for_training[STEPS + name] = whole.steps[number : number + 1].copy()
        return served, for_training
