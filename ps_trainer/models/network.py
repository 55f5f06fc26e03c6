"""Runs a model on arrays: scores for serving, gradients for training."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.config import Config
from ps_trainer.data.rows import Rows
from ps_trainer.models import gates, label_prior, label_scale, precision
from ps_trainer.models.batch_norm import convert_batch_norms
from ps_trainer.models.builtin import BUILT_IN
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.dense import DenseState
from ps_trainer.models.objectives import objective_of
from ps_trainer.models.objectives.base import LossInputs, Retrieval
from ps_trainer.models.scores import score_type, to_logits, to_scores
from ps_trainer.models.step.autograd import Autograd, Inputs
from ps_trainer.models.step.recording import Unrepeatable
from ps_trainer.models.step.replay import Replay, is_replayable
from ps_trainer.models.step.trial import is_same_when_joined

CPU = torch.device("cpu")

# Loss scales, tried in turn until no float16 gradient overflows. A scale that adapted over time would have
# to be checkpointed. The loss is a sum over rows and not a mean, so these are lower than is usual.
_FP16_SCALES = (64.0, 1.0, 1 / 64, 1 / 4096)
# Batches are joined up to so many input values. More would gain nothing, and could exhaust the memory.
_MOST_JOINED_INPUTS = 1 << 20


class Gradients(NamedTuple):
    """The gradients of the weighted sum of the rows' losses. The next batch may overwrite the arrays."""

    scores: np.ndarray  # [rows, labels]
    dense: Tensor  # laid out as `DenseState.weights`, and on its device; zeros where not used
    used: np.ndarray  # bool [parameters]: which are trainable and took part
    embeddings: np.ndarray  # float32 [rows, width]
    retrieval: Retrieval | None = None


class StepOptions(NamedTuple):
    """The options of a training step that stay the same throughout a task."""

    trainable: tuple[bool, ...]  # by parameter
    phase: str


class Network:
    def __init__(self, config: Config, model: nn.Module, device: torch.device = CPU) -> None:
        self._settings, self._schema = config.train, Schema.of(config.spec)
        self._regressions, self._score_type = config.spec.data.regressions, score_type(config.spec)
        self.objective = objective_of(model)(config, model)
        self._device = device
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        self._batch_norms = convert_batch_norms(model) if config.train.sync_batch_norm else []
        self._model = model.to(device)
        self._auto = precision.AutoPrecision(model, config.train.batch_size, device)
        setattr(model, precision.NAME, self._auto)
        self._label_scale = model.get_submodule(label_scale.NAME) if any(self._regressions) else None
        self._prior = cast(label_prior.LabelPrior, model.get_submodule(label_prior.NAME))
        self._gates = cast(gates.FeatureGates, model.get_submodule(gates.NAME))
        self._mode = ""
        self.state = DenseState(self._model)
        self._gates_place = self.state.names.index(gates.OPENING)
        self._may_replay = (
            config.train.replay and is_replayable(model) and device == CPU and not self._batch_norms
        )
        self._replays: dict[tuple[int, StepOptions], Replay | None] = {}  # by the number of rows
        self._joins: dict[tuple[int, StepOptions], bool] = {}  # by the number of batches
        self.why_no_replay: str | None = None  # set only if a replayable model's recording has failed

    def score(
        self, dense: np.ndarray, embeddings: np.ndarray, lengths: np.ndarray, stats: np.ndarray
    ) -> np.ndarray:
        """The scores as serving computes them: [rows, labels]."""
        if not len(dense):
            return np.empty((0, len(self._schema.labels)), self._score_type)
        output = self._run(self._model, dense, embeddings, lengths, stats)
        logits = to_logits(output, len(dense), self._schema).numpy(force=True)
        return to_scores(logits, self._regressions, self._score_type)

    def retrieval(self, *arrays: np.ndarray) -> Retrieval | None:
        """The vectors of a retrieval model, as serving computes them. The arguments are those of `score`."""
        run = partial(self.objective.run, self._model)
        return self.objective.retrieval(lambda: self._run(run, *arrays).numpy(force=True))

    def _run(self, forward: Callable[[Batch], Tensor], dense: np.ndarray, *sparse: np.ndarray) -> Tensor:
        self._enter("score")
        self._auto.is_on = False
        sparse = gates.gated(sparse[0], self._gates.factors()), *sparse[1:]
        # The dense values are copied, since a model may change them in place and the caller reuses them.
        values, embeddings, lengths, stats = map(self._tensor, (dense.copy(), *sparse))
        with torch.no_grad():
            return forward(
                Batch(self._schema, values, embeddings, lengths, stats, self._schema.scoring_phase)
            )

    def learn(
        self,
        rows: Rows,
        embeddings: np.ndarray,
        lengths: np.ndarray,
        stats: np.ndarray,
        *,
        seed: int,
        options: StepOptions,
        item_shows: np.ndarray | None = None,
        is_rehearsal: bool = False,
    ) -> Gradients | None:
        """Computes a batch's gradients, or returns None if its loss or a gradient is not finite.

        When it returns None, the model's buffers are unchanged.
        """
        if not len(rows):
            nothing = torch.zeros_like(self.state.weights)
            return Gradients(
                rows.labels.astype(self._score_type),
                nothing,
                np.zeros(len(options.trainable), bool),
                embeddings.copy(),
            )
        with np.errstate(all="ignore"):
            self._enter("learn" if len(rows) > 1 else "learn from one row")
            step, before = self._step(rows, options), self.state.buffers()
            factors = self._gates.factors()
            sparse = [gates.gated(embeddings, factors), lengths, stats]
            if not is_rehearsal and self._prior.is_open.numpy(force=True).any():
                self._fit_prior(step, rows, sparse, seed)
            for scale in _FP16_SCALES if self._settings.precision == "fp16" else (1.0,):
                self._seed(seed)
                gradients = self._gradients(step, rows, sparse, item_shows, scale)
                # A buffer may hold infinities by design, as a mask does, but it may not gain any.
                if gradients and np.isfinite(self.state.buffers()).sum() >= np.isfinite(before).sum():
                    return (
                        gradients
                        if factors is None
                        else self._through_gates(gradients, embeddings, factors, options)
                    )
                self.state.load_buffers(before)
        return None

    def share_batch_norm(self, is_shared: bool) -> None:
        for layer in self._batch_norms:
            layer.is_shared = is_shared

    def may_join(self, batches: int, options: StepOptions) -> bool:
        """Whether `batches` full batches get the same gradients from one call to `learn` as one by one."""
        if (key := (batches, options)) not in self._joins:
            self._joins[key] = self._may_try_joining(batches) and self._try_joining(batches, options)
        return self._joins[key]

    def _may_try_joining(self, batches: int) -> bool:
        """On a GPU, an index out of range in the trial's made-up rows would end the process."""
        width = self._schema.dense_size + self._schema.width + self._schema.stats_size
        fits = batches * self._settings.batch_size * width <= _MOST_JOINED_INPUTS
        is_safe = self._device == CPU or type(self._model) in BUILT_IN.values()
        return fits and is_safe and not self.objective.compares_rows

    def _try_joining(self, batches: int, options: StepOptions) -> bool:
        size, step = self._settings.batch_size, replace(self._autograd(options), precision="fp32")
        with np.errstate(all="ignore"):
            self._enter("learn")
            if is_same := is_same_when_joined(step, batches, size, may_change=is_replayable(self._model)):
                self._replay(batches * size, options)
        self.state.tie()
        return is_same

    def _step(self, rows: Rows, options: StepOptions) -> Autograd | Replay:
        if self._settings.precision == "auto" and not self._auto.suits(rows.dense):
            return replace(self._autograd(options), precision="fp32")
        if len(rows) == self._settings.batch_size or (len(rows), options) in self._replays:
            return self._replay(len(rows), options) or self._autograd(options)
        return self._autograd(options)

    def _autograd(self, options: StepOptions) -> Autograd:
        return Autograd(
            self._model, self.state.parameters, self.objective, self._settings.precision, *options
        )

    def _replay(self, rows: int, options: StepOptions) -> Replay | None:
        key = rows, options
        if self._may_replay and key not in self._replays:
            try:
                self._replays[key] = Replay(self._autograd(options), rows)
            except Unrepeatable as reason:
                self._replays[key] = None
                self.state.tie()
                if rows == self._settings.batch_size:
                    self.why_no_replay = str(reason)
        return self._replays.get(key)

    def _gradients(
        self,
        step: Autograd | Replay,
        rows: Rows,
        sparse: list[np.ndarray],
        item_shows: np.ndarray | None,
        scale: float,
    ) -> Gradients | None:
        targets, units = rows.labels, None
        if isinstance(self._label_scale, label_scale.LabelScale):
            units = self._label_scale.mean_and_deviation()
            targets = self._label_scale.standardize(self._tensor(targets))
        targets = np.where(np.isnan(targets), np.float32(0), targets)
        logits, root = step.forward(Inputs(*map(self._tensor, (rows.dense, *sparse, targets))))
        in_units = logits if units is None else (units[0] + units[1] * logits).float()
        scores = to_scores(in_units.numpy(force=True), self._regressions, self._score_type)
        at_root = root.numpy(force=True)
        root_gradient = self.objective.gradient(LossInputs(rows, at_root, scores, targets, item_shows))
        root_gradient *= scale
        dense, used, by_embedding = step.backward(self._tensor(root_gradient))
        if scale != 1:
            dense, by_embedding = dense / scale, by_embedding / scale
        embeddings = by_embedding.numpy(force=True)
        # Squares are summed, since a gradient whose square overflows would ruin an optimizer's state too.
        total = root.sum().item() + (dense @ dense).item() + np.vdot(embeddings, embeddings)
        if not math.isfinite(total):
            return None
        return Gradients(scores, dense, used, embeddings, self.objective.retrieval(lambda: at_root))

    def _fit_prior(self, step: Autograd | Replay, rows: Rows, sparse: list[np.ndarray], seed: int) -> None:
        """Takes a forward pass of its own, which must not count in the buffers of other layers."""
        before, targets = self.state.buffers(), np.nan_to_num(rows.labels)
        self._seed(seed)
        logits, _ = step.forward(Inputs(*map(self._tensor, (rows.dense, *sparse, targets))))
        self.state.load_buffers(before)
        self._prior.fit(logits.numpy(force=True), rows.labels, rows.weights)

    def _through_gates(
        self, found: Gradients, embeddings: np.ndarray, factors: np.ndarray, options: StepOptions
    ) -> Gradients:
        place, used = self._gates_place, found.used.copy()
        used[place] = options.trainable[place]
        self.state.split(found.dense)[place].copy_(
            self._gates.gradient(embeddings, found.embeddings) * bool(used[place])
        )
        return found._replace(used=used, embeddings=found.embeddings * factors)

    def _seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed % 2**64)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed % 2**64)

    def _enter(self, mode: str) -> None:
        """Puts the model into a mode. That walks all its modules, so it is done only on a change."""
        if mode != self._mode:
            self._mode = mode
            self._model.train(mode != "score")
            if mode == "learn from one row":  # one row has no variance, so BatchNorm uses its running one
                for layer in self._model.modules():
                    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                        layer.eval()

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device == CPU else tensor.pin_memory().to(self._device, non_blocking=True)
