"""Trains batches of one size by repeating a recording, with none of the model's Python and no autograd.

A recording freezes every value that the model's Python computes, and no check can find them all. So only a
model whose class declares `replayable = True` is replayed.

The recording is made on a copy of the model, and is compared with autograd on random rows and weights. The
result therefore does not depend on how far a job has come, and a model that fails is left as it was.
"""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Schema
from ps_trainer.models.objectives.base import Outputs
from ps_trainer.models.step.autograd import Autograd, BackwardResult, Inputs
from ps_trainer.models.step.recording import Unrepeatable, record


def is_replayable(model: nn.Module) -> bool:
    """The declaration is not inherited, since a subclass may add Python that a recording would freeze."""
    return vars(type(model)).get("replayable") is True


class Replay:
    """Behaves like the `Autograd` that it is made from, but each call overwrites the results of the last."""

    def __init__(self, original: Autograd, rows: int) -> None:
        """Raises Unrepeatable if the model cannot be recorded, or its recording disagrees with autograd."""
        saved = {id(each): each for each in original.model.state_dict(keep_vars=True).values()}
        self._state = [each.detach() for each in saved.values()]
        self._sizes = [each.numel() for each in original.parameters]
        real = [each.clone() for each in self._state]
        try:
            # The copy shares the weights and the saved buffers with the model, and nothing else.
            twin = replace(original, model=copy.deepcopy(original.model, dict(saved)))
            self._record(twin, rows)
            state = _random_state(list(saved.values()), real)
            self._check(twin, _random_inputs(twin.objective.schema, rows, seed=1), state)
            self.keeps_rows_apart = self._keeps_rows_apart(twin, rows, state)
        except Unrepeatable:
            raise
        except Exception as error:  # if the model itself is at fault, autograd will raise on real rows too
            raise Unrepeatable(f"fails when it is copied and recorded ({error!r})") from error
        finally:
            _copy_all(self._state, real)

    def forward(self, inputs: Inputs) -> Outputs:
        _copy_all(list(self._inputs), list(inputs))
        for call in self._forward_calls:
            call()
        return self._outputs

    def backward(self, root_gradient: Tensor) -> BackwardResult:
        self._root_gradient.copy_(root_gradient)
        for call in self._backward_calls:
            call()
        return self._gradients

    def _record(self, twin: Autograd, rows: int) -> None:
        self._inputs = _random_inputs(twin.objective.schema, rows, seed=0)
        self._outputs, self._forward_calls = record(partial(twin.forward, self._inputs))
        self._root_gradient = torch.ones(self._outputs.root.shape)
        self._gradients, self._backward_calls = record(partial(twin.backward, self._root_gradient))

    def _check(self, twin: Autograd, inputs: Inputs, state: list[Tensor]) -> None:
        """The tolerance is wide, since NumPy's and torch's products round differently and flip some ReLUs."""
        expected, found = self._run(twin, inputs, state), self._run(self, inputs, state)
        noise = 1e-6 * max(each.norm() for each in expected[: -len(state) or None])
        if any(
            (one - other).norm() > 0.01 * one.norm() + noise
            for one, other in zip(expected, found, strict=True)
        ):
            raise Unrepeatable("gives other results than its recording does")

    def _keeps_rows_apart(self, twin: Autograd, rows: int, state: list[Tensor]) -> bool:
        """Whether a row's result is the same whatever else is in its batch. With BatchNorm it is not."""
        inputs, others = (_random_inputs(twin.objective.schema, rows, seed) for seed in (1, 2))
        for own, other in zip(inputs, others, strict=True):
            other[::2] = own[::2]
        first, second = (self._run(self, each, state)[0] for each in (inputs, others))
        return first.ndim > 0 and bool(first.any()) and torch.equal(first[::2], second[::2])

    def _run(self, step: "Autograd | Replay", inputs: Inputs, state: list[Tensor]) -> list[Tensor]:
        """Runs a step from `state`. Returns copies of the root, the gradients, the weights and buffers."""
        _copy_all(self._state, state)
        torch.default_generator.manual_seed(0)
        root = step.forward(inputs).root
        dense, _, embeddings = step.backward(torch.ones(root.shape))
        results = root, embeddings, *dense.split(self._sizes), *self._state
        return [each.detach().double().nan_to_num(0, 0, 0) for each in results]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _random_inputs(schema: Schema, rows: int, seed: int) -> Inputs:
    draw = partial(torch.rand, rows, generator=torch.Generator().manual_seed(seed))
    lengths = draw(len(schema.sequences)) * (torch.tensor(list(schema.sequences.values())) + 1)
    embeddings, labels = draw(schema.width) - 0.5, draw(len(schema.labels)).round()
    return Inputs(draw(schema.dense_size), embeddings, lengths.int(), draw(schema.stats_size), labels)


def _random_state(saved: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """Random weights and perturbed buffers. A layer that starts at zero would hide the layers before it."""
    generator, state = torch.Generator().manual_seed(0), []
    for tensor, value in zip(saved, values, strict=True):
        drawn = torch.rand(value.shape, generator=generator)
        if not isinstance(tensor, nn.Parameter):
            state.append(value + drawn if value.is_floating_point() else value)
        else:
            state.append(
                drawn if value.ndim < 2 else (2 * drawn - 1) * max(value.shape[1:].numel(), 1) ** -0.5
            )
    return state
