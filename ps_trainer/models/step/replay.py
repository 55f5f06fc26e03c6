"""Trains batches of one size by repeating a recording, with none of the model's Python and no autograd.

A recording freezes every value that the model's Python computes, and no check can find them all. So only a
model whose class declares `replayable = True` is replayed.
"""

from functools import partial

import torch
from torch import Tensor, nn

from ps_trainer.models.objectives.base import Outputs
from ps_trainer.models.step.autograd import Autograd, BackwardResult, Inputs
from ps_trainer.models.step.recording import Unrepeatable, record
from ps_trainer.models.step.trial import Trial, copy_all, finite, trying


def is_replayable(model: nn.Module) -> bool:
    """The declaration is not inherited, since a subclass may add Python that a recording would freeze."""
    return vars(type(model)).get("replayable") is True


class Replay:
    """Behaves like the `Autograd` that it is made from, but each call overwrites the results of the last."""

    def __init__(self, original: Autograd, rows: int) -> None:
        """Raises Unrepeatable if the model cannot be recorded, or its recording disagrees with autograd."""
        try:
            with trying(original, rows) as trial:
                self._record(trial)
                self._check(trial)
        except Unrepeatable:
            raise
        except Exception as error:  # if the model itself is at fault, autograd will raise on real rows too
            raise Unrepeatable(f"fails when it is copied and recorded ({error!r})") from error

    def forward(self, inputs: Inputs) -> Outputs:
        copy_all(list(self._inputs), list(inputs))
        for call in self._forward_calls:
            call()
        return self._outputs

    def backward(self, root_gradient: Tensor) -> BackwardResult:
        self._root_gradient.copy_(root_gradient)
        for call in self._backward_calls:
            call()
        return self._gradients

    def _record(self, trial: Trial) -> None:
        self._inputs = trial.inputs(seed=0)
        self._outputs, self._forward_calls = record(partial(trial.twin.forward, self._inputs))
        self._root_gradient = torch.ones(self._outputs.root.shape)
        self._gradients, self._backward_calls = record(partial(trial.twin.backward, self._root_gradient))

    def _check(self, trial: Trial) -> None:
        """The tolerance is wide, since NumPy's and torch's products round differently and flip some ReLUs."""
        inputs = trial.inputs(seed=1)
        expected, found = _run(trial.twin, trial, inputs), _run(self, trial, inputs)
        noise = 1e-6 * max(each.norm() for each in expected[: -len(trial.state)])
        if any(
            (one - other).norm() > 0.01 * one.norm() + noise
            for one, other in zip(expected, found, strict=True)
        ):
            raise Unrepeatable("gives other results than its recording does")


def _run(step: Autograd | Replay, trial: Trial, inputs: Inputs) -> list[Tensor]:
    """Returns copies of the root, the gradients, the weights and the buffers after a step."""
    root, embeddings, dense = trial.run(step, inputs)
    by_parameter = dense.split([each.numel() for each in trial.twin.parameters])
    return [each.double() for each in (root, embeddings, *by_parameter, *map(finite, trial.state))]
