"""Runs a model on arrays: scores for serving, gradients for training."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.config import Config
from ps_trainer.config.training import TrainSettings
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.models import label_scale
from ps_trainer.models.batch_norm import convert_batch_norms
from ps_trainer.models.contract import Batch, Schema, Towers
from ps_trainer.models.dense import DenseState
from ps_trainer.models.loss.labels import LabelLosses, to_scores
from ps_trainer.models.loss.retrieval import InBatch
from ps_trainer.models.step.autograd import Autograd, Inputs, to_logits
from ps_trainer.models.step.recording import Unrepeatable
from ps_trainer.models.step.replay import Replay
from ps_trainer.strategies import STRATEGIES

CPU = torch.device("cpu")

# Loss scales, tried in turn until no float16 gradient overflows. A scale that adapted over time would have
# to be checkpointed. The loss is a sum over rows and not a mean, so these are lower than is usual.
_FP16_SCALES = (64.0, 1.0, 1 / 64, 1 / 4096)


class Gradients(NamedTuple):
    """The gradients of the weighted sum of the rows' losses. The next batch may overwrite them."""

    scores: np.ndarray  # float32 [rows, labels]
    dense: Tensor  # laid out as `DenseState.weights`, and on its device; zeros where not used
    used: np.ndarray  # bool [parameters]: which are trainable and took part
    embeddings: np.ndarray  # float32 [rows, width]
    vectors: np.ndarray | None = None  # of a retrieval model: both towers', side by side


class Lesson(NamedTuple):
    """What stays the same for all batches of a task."""

    trainable: tuple[bool, ...]  # by parameter
    phase: str = ""


class Network:
    def __init__(self, config: Config, model: nn.Module, device: torch.device = CPU) -> None:
        self._settings, self._schema = config.train, Schema.of(config.spec)
        self._regressions = config.spec.data.regressions
        self._losses, self._has_own_loss = LabelLosses(config), callable(getattr(model, "loss", None))
        self.in_batch = InBatch(self._schema, model.towers) if isinstance(model, Towers) else None
        self._device = device
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        self._batch_norms = convert_batch_norms(model) if config.train.sync_batch_norm else []
        self._model = model.to(device)
        self._label_scale = model.get_submodule(label_scale.NAME) if any(self._regressions) else None
        self._mode = ""
        self.state = DenseState(self._model)
        self._may_replay = config.train.replay and device == CPU and not self._batch_norms
        self._replays: dict[tuple[int, Lesson], Replay | None] = {}  # by rows
        self.why_no_replay: str | None = None

    def score(
        self, dense: np.ndarray, embeddings: np.ndarray, lengths: np.ndarray, stats: np.ndarray | None = None
    ) -> np.ndarray:
        """The scores as serving computes them: float32 [rows, labels]."""
        if not len(dense):
            return np.empty((0, len(self._schema.labels)), np.float32)
        output = self._run(self._model, dense, embeddings, lengths, stats)
        return to_scores(to_logits(output, len(dense), self._schema).numpy(force=True), self._regressions)

    def vectors(self, dense: np.ndarray, *sparse: np.ndarray) -> np.ndarray:
        """For a retrieval model: both towers' vectors side by side, as serving computes them."""
        assert isinstance(self._model, Towers)
        return self._run(self._model.vectors, dense, *sparse).numpy(force=True)

    def _run(
        self, forward: Callable[[Batch], Tensor], dense: np.ndarray, *sparse: np.ndarray | None
    ) -> Tensor:
        self._enter("score")
        # The dense values are copied, since a model may change them in place and the caller reuses them.
        tensors: list[Any] = [self._tensor(each) for each in (dense.copy(), *sparse) if each is not None]
        with torch.no_grad():
            return forward(Batch(self._schema, *tensors))

    def learn(
        self,
        rows: Rows,
        embeddings: np.ndarray,
        lengths: np.ndarray,
        stats: np.ndarray | None = None,
        *,
        seed: int,
        lesson: Lesson,
        item_shows: np.ndarray | None = None,
    ) -> Gradients | None:
        """Computes a batch's gradients, or returns None if its loss or a gradient is not finite.

        In that case the model's buffers are left as they were.
        """
        if not len(rows):
            nothing = torch.zeros_like(self.state.weights)
            return Gradients(
                rows.labels.copy(), nothing, np.zeros(len(lesson.trainable), bool), embeddings.copy()
            )
        with np.errstate(all="ignore"):
            self._enter("learn" if len(rows) > 1 else "learn from one row")
            step, before = self._step(len(rows), lesson), self.state.buffers()
            stats = np.zeros((len(rows), self._schema.stats_size), np.float32) if stats is None else stats
            for scale in _FP16_SCALES if self._settings.precision == "fp16" else (1.0,):
                torch.default_generator.manual_seed(seed % 2**64)
                if self._device.type == "cuda":
                    torch.cuda.manual_seed(seed % 2**64)
                gradients = self._gradients(step, rows, [embeddings, lengths, stats], item_shows, scale)
                # A buffer may hold infinities by design, as a mask does, but it may not gain any.
                if gradients and np.isfinite(self.state.buffers()).sum() >= np.isfinite(before).sum():
                    return gradients
                self.state.load_buffers(before)
        return None

    def share_batch_norm(self, is_shared: bool) -> None:
        for layer in self._batch_norms:
            layer.is_shared = is_shared

    def may_join(self, batches: int, lesson: Lesson) -> bool:
        """Whether so many full batches get the same gradients in one call to `learn` as in one call each."""
        with np.errstate(all="ignore"):
            self._enter("learn")
            single = self._replay(size := self._settings.batch_size, lesson)
            return bool(
                single
                and single.keeps_rows_apart
                and not self.in_batch
                and self._replay(batches * size, lesson)
            )

    def _step(self, rows: int, lesson: Lesson) -> Autograd | Replay:
        if rows == self._settings.batch_size or (rows, lesson) in self._replays:
            return self._replay(rows, lesson) or self._autograd(lesson)
        return self._autograd(lesson)

    def _autograd(self, lesson: Lesson) -> Autograd:
        return Autograd(self._model, self.state.parameters, self._schema, self._settings.precision, *lesson)

    def _replay(self, rows: int, lesson: Lesson) -> Replay | None:
        key = rows, lesson
        if self._may_replay and key not in self._replays:
            try:
                self._replays[key] = Replay(self._autograd(lesson), rows)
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
        scores, vectors = to_scores(in_units.numpy(force=True), self._regressions), None
        if self.in_batch:
            slopes = self.in_batch.slopes(vectors := root.numpy(force=True), rows, item_shows)
        elif self._has_own_loss:
            slopes = self._losses.weigh_own(rows, tuple(root.shape))
        else:
            slopes = self._losses.slopes(rows, logits.numpy(force=True), scores, targets)
        slopes *= scale
        dense, used, by_embedding = step.backward(self._tensor(slopes))
        if scale != 1:
            dense, by_embedding = dense / scale, by_embedding / scale
        embeddings = by_embedding.numpy(force=True)
        # Squares are summed, since a gradient whose square overflows would ruin an optimizer's state too.
        total = root.sum().item() + (dense @ dense).item() + np.vdot(embeddings, embeddings)
        return Gradients(scores, dense, used, embeddings, vectors) if math.isfinite(total) else None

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


def pick_device(settings: TrainSettings, local_worker: int) -> torch.device:
    """Workers of a host take its GPUs in turn. Counting them does not start CUDA, so a fork may follow."""
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if 0 < count <= local_worker and STRATEGIES[settings.strategy].all_reduces:
        raise UserError(
            f"train.strategy: under {settings.strategy} each worker needs a GPU of its own, but this host "
            f"has {count} and runs more workers; run fewer on it"
        )
    if count:
        return torch.device("cuda", local_worker % count)
    if settings.device == "cuda":
        cause = "this host shows no GPU" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"
        raise UserError(f'train.device is "cuda", but {cause}. Set it to "cpu", or to "auto" to use any GPU')
    if settings.sync_batch_norm:
        raise UserError(
            'train.sync_batch_norm: torch offers it only on GPUs; remove it, or set train.device to "cuda"'
        )
    return CPU
