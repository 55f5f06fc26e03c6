"""Tries a copy of a model on random rows and weights, to find out how its steps may be sped up.

The result therefore does not depend on how far a job has come, and the model is left as it was.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from ps_trainer.models.layers import Standardize
from ps_trainer.models.objectives.base import Outputs
from ps_trainer.models.step.autograd import Autograd, BackwardResult, Inputs


class ForwardAndBackward(Protocol):
    """An `Autograd`, or a recording of one."""

    def forward(self, inputs: Inputs) -> Outputs: ...

    def backward(self, root_gradient: Tensor) -> BackwardResult: ...


class Trial:
    def __init__(self, original: Autograd, rows: int) -> None:
        saved = {id(each): each for each in original.model.state_dict(keep_vars=True).values()}
        self.state = [each.detach() for each in saved.values()]
        # The copy shares the weights and the saved buffers with the model, and nothing else.
        self.twin = replace(original, model=copy.deepcopy(original.model, dict(saved)))
        self._rows, self._random_state = rows, _random_state(list(saved.values()))

    def inputs(self, seed: int) -> Inputs:
        schema = self.twin.objective.schema
        draw = partial(torch.rand, self._rows, generator=torch.Generator().manual_seed(seed))
        lengths = draw(len(schema.sequences)) * (torch.tensor(list(schema.sequences.values())) + 1)
        embeddings, labels = draw(schema.width) - 0.5, draw(len(schema.labels)).round()
        drawn = draw(schema.dense_size), embeddings, lengths.int(), draw(schema.stats_size), labels
        return Inputs(*(each.to(self.state[0].device) for each in drawn))

    def reset(self) -> None:
        """Puts the same random weights in place each time, and seeds torch."""
        copy_all(self.state, self._random_state)
        torch.manual_seed(0)

    def run(self, step: ForwardAndBackward, inputs: Inputs) -> list[Tensor]:
        """Resets, and takes a step. Returns copies of the root, and of the two gradients."""
        self.reset()
        root = step.forward(inputs).root
        dense, _, embeddings = step.backward(torch.ones_like(root))
        return [finite(each) for each in (root, embeddings, dense)]


@contextmanager
def trying(original: Autograd, rows: int) -> Iterator[Trial]:
    trial = Trial(original, rows)
    real = [each.clone() for each in trial.state]
    try:
        yield trial
    finally:
        copy_all(trial.state, real)


def is_same_when_joined(original: Autograd, batches: int, size: int, *, may_change: bool) -> bool:
    """Whether one call on some batches gives the results and gradients of a call on each.

    With BatchNorm it does not, nor with a loss that divides by the number of rows. Without `may_change`, a
    call must also leave the model as it is, since a model that counts its calls would count fewer.
    """
    try:
        with trying(original, batches * size) as trial:
            model, inputs = trial.twin.model, trial.inputs(seed=1)
            for layer in model.modules():
                if isinstance(layer, nn.modules.dropout._DropoutNd):
                    layer.eval()
            for values in inputs.dense, inputs.embeddings, inputs.stats:
                values[:size] /= 2  # so that a mean or a maximum over the rows differs between the batches
            trial.reset()
            before, joined = _numbers(model), trial.run(trial.twin, inputs)
            if not may_change and _numbers(model) != before:
                return False
            parts = zip(*(each.split(size) for each in inputs), strict=True)
            roots, embeddings, dense = zip(
                *(trial.run(trial.twin, Inputs(*each)) for each in parts), strict=True
            )
            apart = torch.cat(roots), torch.cat(embeddings), torch.stack(dense).sum(0)
    except Exception:  # if the model itself is at fault, it will raise on real rows too
        return False
    return bool(joined[0].any()) and all(
        (one - other).norm() <= 1e-3 * one.norm() for one, other in zip(joined, apart, strict=True)
    )


def finite(values: Tensor) -> Tensor:
    return values.detach().nan_to_num(0, 0, 0)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _numbers(model: nn.Module) -> list[object]:
    """What the layers hold besides their parameters. `Standardize` works with batches of any size."""
    layers = [layer for layer in model.modules() if not isinstance(layer, Standardize)]
    held = [each for layer in layers for each in (*layer.buffers(recurse=False), *vars(layer).values())]
    tensors = [each.numpy(force=True).tobytes() for each in held if isinstance(each, Tensor)]
    return [*tensors, *(each for each in held if isinstance(each, int | float))]


def _random_state(saved: list[Tensor]) -> list[Tensor]:
    """Random weights and perturbed buffers. A layer that starts at zero would hide the layers before it."""
    generator, state = torch.Generator().manual_seed(0), []
    for tensor in saved:
        drawn = torch.rand(tensor.shape, generator=generator).to(tensor.device)
        if not isinstance(tensor, nn.Parameter):
            state.append(tensor.detach() + drawn if tensor.is_floating_point() else tensor.clone())
        else:
            state.append(
                drawn if tensor.ndim < 2 else (2 * drawn - 1) * max(tensor.shape[1:].numel(), 1) ** -0.5
            )
    return state
