"""Tries a copy of a model on random rows and weights, to find out how its steps may be sped up.

The result therefore does not depend on how far a job has come, and the model is left as it was.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ps_trainer.models.layers import Standardize
from ps_trainer.models.step.autograd import Autograd, Inputs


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


@contextmanager
def trying(original: Autograd, rows: int) -> Iterator[Trial]:
    trial = Trial(original, rows)
    real = [each.clone() for each in trial.state]
    try:
        yield trial
    finally:
        copy_all(trial.state, real)


def keeps_rows_apart(original: Autograd, rows: int, *, may_count: bool) -> bool:
    """Whether a row's result is the same whatever else is in its batch. With BatchNorm it is not.

    Without `may_count`, a call must also leave the model's buffers and numbers as they are.
    """
    try:
        with trying(original, rows) as trial, torch.no_grad():
            inputs, others, roots = trial.inputs(seed=1), trial.inputs(seed=2), []
            for own, other in zip(inputs, others, strict=True):
                other[::2] = own[::2]
            for each in inputs, others:
                trial.reset()
                before = _numbers(trial.twin.model)
                roots.append(trial.twin.forward(each).root.nan_to_num(0, 0, 0))
                if not may_count and _numbers(trial.twin.model) != before:
                    return False
    except Exception:  # if the model itself is at fault, it will raise on real rows too
        return False
    first, second = roots
    return first.ndim > 0 and bool(first.any()) and torch.equal(first[::2], second[::2])


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _numbers(model: nn.Module) -> list[object]:
    """The values of the layers' buffers and plain numbers. `Standardize` works with batches of any size."""
    layers = [layer for layer in model.modules() if not isinstance(layer, Standardize)]
    buffers = [each.numpy(force=True).tobytes() for layer in layers for each in layer.buffers(recurse=False)]
    return [
        *buffers,
        *(each for layer in layers for each in vars(layer).values() if isinstance(each, int | float)),
    ]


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
