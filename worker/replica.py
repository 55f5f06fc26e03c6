"""`collective`: a worker's own copy of the dense net and its optimizer, which all workers keep equal."""

from typing import Any, NamedTuple

import numpy as np
import torch

from ps_trainer.config.training import TrainSettings
from ps_trainer.models.dense import DenseState
from ps_trainer.models.optimizer import FlatOptimizer, rate_factor
from ps_trainer.wire.all_reduce import WorkerGroup
from ps_trainer.wire.messages import DenseSlice, Replicate


class Share(NamedTuple):
    """What one worker adds to a round."""

    rows: int
    gradient: torch.Tensor  # the mean over these rows
    used: np.ndarray  # bool by parameter: whether it has a gradient


class Replica:
    def __init__(
        self, settings: TrainSettings, net: DenseState, group: WorkerGroup, start: Replicate
    ) -> None:
        """Only the first worker is sent the net. The others get it from that one."""
        self.group, self._net, self._settings, self._steps = group, net, settings, start.steps
        fresh = FlatOptimizer(settings.optimizer, net.offsets, 0, len(net.weights))
        arrays = start.dense or DenseSlice(
            net.weights.numpy(force=True), net.buffers(), fresh.state, fresh.steps
        )
        weights, buffers, state, steps = tensors = [torch.tensor(array) for array in arrays]
        for tensor in tensors:
            group.copy_from_first(tensor)
        net.load(weights.numpy(), buffers.numpy())
        self._buffers, self._parameter_steps = buffers.numpy(), steps.numpy()
        self._state = state.to(net.weights.device)
        self._optimizer = self._torch_optimizer(fresh)

    def step(self, share: Share | None, lr: float, *, has_data: bool) -> bool:
        """Takes part in a round, and applies its mean gradient. Returns False if no worker had data left."""
        own_rows, before, now = share.rows if share else 0, self._buffers, self._net.buffers()
        # Buffers travel as changes, so that one that no worker has changed keeps its exact value.
        changes = np.subtract(now, before, out=np.zeros_like(now), where=now != before) * own_rows
        used = share.used if share else np.zeros(len(self._parameter_steps))
        sums = np.concatenate([[has_data, own_rows], used, changes])
        self.group.add_up(torch.from_numpy(sums))
        (workers, rows), used, changes = np.split(sums, [2, 2 + len(used)])
        if rows:
            gradient = share.gradient.mul_(own_rows / rows) if share else torch.zeros_like(self._net.weights)
            self.group.add_up(gradient)
            self._update(gradient, used > 0, lr * rate_factor(self._settings.schedule, self._steps))
            self._buffers, self._steps = before + changes / rows, self._steps + 1
            self._net.load_buffers(self._buffers)
        return bool(workers)

    def to_slice(self) -> DenseSlice:
        weights, state = self._net.weights.numpy(force=True), self._state.numpy(force=True)
        return DenseSlice(weights, self._buffers, state, self._parameter_steps)

    def _update(self, gradient: torch.Tensor, used: np.ndarray, lr: float) -> None:
        (group,) = self._optimizer.param_groups
        group["lr"] = lr
        for view, own, is_used in zip(group["params"], self._net.split(gradient), used, strict=False):
            view.grad = own if is_used else None
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._parameter_steps += used
        self._net.tie()

    def _torch_optimizer(self, flat: FlatOptimizer) -> torch.optim.Optimizer:
        """Its state is views of `_state`, which is laid out as the servers' is under other strategies."""
        settings, weights = self._settings.optimizer, self._net.weights
        views = self._net.split(weights) or [weights]  # torch refuses an optimizer of nothing
        kinds: dict[str, tuple[Any, list[str], dict[str, Any]]] = {
            "sgd": (torch.optim.SGD, ["momentum_buffer"], {"momentum": settings.momentum}),
            "adagrad": (torch.optim.Adagrad, ["sum"], {"eps": flat.eps}),
            "adam": (torch.optim.Adam, ["exp_avg", "exp_avg_sq"], {"eps": flat.eps, "betas": settings.betas}),
            "adamw": (
                torch.optim.AdamW,
                ["exp_avg", "exp_avg_sq"],
                {"eps": flat.eps, "betas": settings.betas},
            ),
        }
        kind, slots, options = kinds[settings.name]
        optimizer = kind(views, weight_decay=flat.decay, fused=True, **options)
        states = zip(*map(self._net.split, self._state), strict=True)
        for view, state, steps in zip(views, states, self._parameter_steps, strict=False):
            step = torch.tensor(float(steps), device=weights.device)
            optimizer.state[view] = {"step": step, **dict(zip(slots, state, strict=True))}
        return optimizer
