"""Trains batches of one size by repeating a recording, with none of the model's Python and no autograd.

The recording is made on a copy of the model and on made-up rows. So it does not depend on where a job
resumed, and a model that cannot be replayed is left as it was.
"""

import copy
import pickle
import random
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.models.contract import Schema
from ps_trainer.models.step.autograd import Autograd, Derivatives, Inputs, Outputs
from ps_trainer.models.step.recording import Unrepeatable, record


class Replay:
    """Works as the `Autograd` that it is made from, but each call overwrites the results of the last."""

    def __init__(self, original: Autograd, rows: int) -> None:
        """Raises Unrepeatable if the model does anything that a recording would miss."""
        saved = list(original.model.state_dict(keep_vars=True).values())
        values = [each.detach().clone() for each in saved]
        restore = partial(_copy_all, [each.detach() for each in saved], values)
        try:
            twin = replace(original, model=copy.deepcopy(original.model, {id(each): each for each in saved}))
            self._record(twin, rows, {id(each) for each in saved})

            def run(step: Autograd | Replay, inputs: Inputs) -> list[Tensor]:
                restore()
                torch.default_generator.manual_seed(0)
                root = step.forward(inputs).root
                dense, _, embeddings = step.backward(torch.ones(root.shape))
                return [
                    each.detach().to(torch.float64, copy=True) for each in (root, dense, embeddings, *saved)
                ]

            inputs = _made_up(twin.schema, rows, seed=1)
            expected, found = run(twin, inputs), run(self, inputs)
            for own, other in zip(inputs, _made_up(twin.schema, rows, seed=2), strict=True):
                own[1::2] = other[1::2]
            among_others = run(self, inputs)[0]
        except Unrepeatable:
            raise
        except Exception as error:  # if it is no fault of the made-up rows, the real ones will raise it too
            raise Unrepeatable(f"fails when it is copied and recorded ({error!r})") from error
        finally:
            restore()
        if not all(map(_are_close, expected, found)):
            raise Unrepeatable("gives other results than its recording does")
        self.keeps_rows_apart = among_others.ndim > 0 and torch.equal(among_others[::2], found[0][::2])
        """Whether a row's result is the same whatever else is in its batch. With BatchNorm it is not."""

    def forward(self, inputs: Inputs) -> Outputs:
        _copy_all(list(self._inputs), list(inputs))
        for call in self._forward_calls:
            call()
        return self._outputs

    def backward(self, slopes: Tensor) -> Derivatives:
        self._slopes.copy_(slopes)
        for call in self._backward_calls:
            call()
        return self._derivatives

    def _record(self, twin: Autograd, rows: int, saved: set[int]) -> None:
        before = _python_state(twin.model, saved)
        self._inputs = _made_up(twin.schema, rows, seed=0)
        self._outputs, self._forward_calls = record(partial(twin.forward, self._inputs))
        self._slopes = torch.ones(self._outputs.root.shape)
        self._derivatives, self._backward_calls = record(partial(twin.backward, self._slopes))
        if changed := [
            name for name, now in _python_state(twin.model, saved).items() if before.get(name) != now
        ]:
            raise Unrepeatable(f"changes {changed[0]} in Python")


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _made_up(schema: Schema, rows: int, seed: int) -> Inputs:
    draw = partial(torch.rand, rows, generator=torch.Generator().manual_seed(seed))
    lengths = draw(len(schema.sequences)) * (torch.tensor(list(schema.sequences.values())) + 1)
    embeddings, labels = draw(schema.width) - 0.5, draw(len(schema.labels)).round()
    return Inputs(draw(schema.dense_size), embeddings, lengths.int(), draw(schema.stats_size), labels)


def _are_close(expected: Tensor, found: Tensor) -> bool:
    """Two libraries' matrix products round differently, which may also tip a few ReLUs."""
    expected, found = (each.nan_to_num(0, 0, 0) for each in (expected, found))
    return bool((expected - found).norm() <= 0.01 * expected.norm())


def _python_state(model: nn.Module, saved: set[int]) -> dict[str, object]:
    """By name, a description of each value outside of torch that a forward pass could change."""

    def describe(value: object, depth: int = 4) -> object:
        if isinstance(value, Tensor):  # those that are saved may change in place, since a recording does too
            return id(value), value.data_ptr(), id(value) in saved or value._version
        if depth and isinstance(value, dict | list | tuple | set):
            return [
                describe(each, depth - 1) for each in (value.values() if isinstance(value, dict) else value)
            ]
        with suppress(Exception):  # what cannot be pickled, such as a file, is taken to be constant
            return id(value) if callable(value) else pickle.dumps(value)
        return id(value)

    state: dict[str, object] = {
        "the random numbers": pickle.dumps((random.getstate(), np.random.get_state()))
    }
    for path, module in model.named_modules(prefix="self"):
        state |= {f"{path}.{name}": describe(value) for name, value in vars(module).items()}
        if not (kind := type(module)).__module__.startswith("torch."):
            shared = vars(kind) | getattr(sys.modules.get(kind.__module__), "__dict__", {})
            state |= {name: describe(value) for name, value in shared.items() if not name.startswith("__")}
    return state
