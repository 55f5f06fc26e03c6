"""Runs a model on arrays: scores for serving, gradients for training."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ps_trainer.config import Config
from ps_trainer.config.training import TrainSettings
from ps_trainer.data.rows import Rows
from ps_trainer.errors import UserError
from ps_trainer.models import label_scale
from ps_trainer.models.batch_norm import convert_batch_norms
from ps_trainer.models.contract import Batch, Schema
from ps_trainer.models.dense import DenseState
from ps_trainer.models.losses import loss_slopes, sigmoid
from ps_trainer.models.step.autograd import Autograd, Inputs, not_by_row, to_logits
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


class Network:
    def __init__(self, config: Config, model: nn.Module, device: torch.device = CPU) -> None:
        self._schema = Schema.of(config)
        self._settings = config.train
        self._device = device
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        self._batch_norms = convert_batch_norms(model) if config.train.sync_batch_norm else []
        self._model = model.to(device)
        self._label_scale = model.get_submodule(label_scale.NAME) if config.choices.scale_labels else None
        self._mode = ""
        self.state = DenseState(self._model)
        self._may_replay = config.train.replay and device == CPU and not self._batch_norms
        self._replays: dict[tuple[int, bytes], Replay | None] = {}  # by rows, and by what is trainable
        self.why_no_replay: str | None = None

    def score(
        self, dense: np.ndarray, embeddings: np.ndarray, lengths: np.ndarray, stats: np.ndarray | None = None
    ) -> np.ndarray:
        """The scores as serving computes them: float32 [rows, labels]."""
        if not len(dense):
            return np.empty((0, len(self._schema.labels)), np.float32)
        self._enter("score")
        with torch.no_grad():
            # The dense values are copied, since a model may change them in place and the caller reuses them.
            arrays = dense.copy(), embeddings, lengths, stats
            output = self._model(
                Batch(self._schema, *(self._tensor(each) for each in arrays if each is not None))
            )
        return to_scores(to_logits(output, len(dense), self._schema).numpy(force=True), self._settings)

    def learn(
        self,
        rows: Rows,
        embeddings: np.ndarray,
        lengths: np.ndarray,
        stats: np.ndarray | None = None,
        *,
        seed: int,
        trainable: np.ndarray,
    ) -> Gradients | None:
        """Computes a batch's gradients, or returns None if its loss or a gradient is not finite.

        In that case the model's buffers are left as they were.
        """
        if not len(rows):
            nothing = torch.zeros_like(self.state.weights)
            return Gradients(rows.labels.copy(), nothing, np.zeros_like(trainable), embeddings.copy())
        with np.errstate(all="ignore"):
            self._enter("learn" if len(rows) > 1 else "learn from one row")
            step, before = self._step(len(rows), trainable), self.state.buffers()
            stats = np.zeros((len(rows), self._schema.stats_size), np.float32) if stats is None else stats
            for scale in _FP16_SCALES if self._settings.precision == "fp16" else (1.0,):
                torch.default_generator.manual_seed(seed % 2**64)
                if self._device.type == "cuda":
                    torch.cuda.manual_seed(seed % 2**64)
                gradients = self._gradients(step, rows, [embeddings, lengths, stats], scale)
                # A buffer may hold infinities by design, as a mask does, but it may not gain any.
                if gradients and np.isfinite(self.state.buffers()).sum() >= np.isfinite(before).sum():
                    return gradients
                self.state.load_buffers(before)
        return None

    def share_batch_norm(self, is_shared: bool) -> None:
        for layer in self._batch_norms:
            layer.is_shared = is_shared

    def may_join(self, batches: int, trainable: np.ndarray) -> bool:
        """Whether so many full batches get the same gradients in one call to `learn` as in one call each."""
        with np.errstate(all="ignore"):
            self._enter("learn")
            single = self._replay(size := self._settings.batch_size, trainable)
            return bool(single and single.keeps_rows_apart and self._replay(batches * size, trainable))

    def _step(self, rows: int, trainable: np.ndarray) -> Autograd | Replay:
        if rows == self._settings.batch_size or (rows, trainable.tobytes()) in self._replays:
            return self._replay(rows, trainable) or self._autograd(trainable)
        return self._autograd(trainable)

    def _autograd(self, trainable: np.ndarray) -> Autograd:
        return Autograd(self._model, self.state.parameters, self._schema, self._settings.precision, trainable)

    def _replay(self, rows: int, trainable: np.ndarray) -> Replay | None:
        key = rows, trainable.tobytes()
        if self._may_replay and key not in self._replays:
            try:
                self._replays[key] = Replay(self._autograd(trainable), rows)
            except Unrepeatable as reason:
                self._replays[key] = None
                self.state.tie()
                if rows == self._settings.batch_size:
                    self.why_no_replay = str(reason)
        return self._replays.get(key)

    def _gradients(
        self, step: Autograd | Replay, rows: Rows, sparse: list[np.ndarray], scale: float
    ) -> Gradients | None:
        labels, mean, deviation = rows.labels, None, None
        if isinstance(self._label_scale, label_scale.LabelScale):
            mean, deviation = self._label_scale.mean_and_deviation()
            labels = self._label_scale.standardize(self._tensor(labels))
        outputs = step.forward(Inputs(*map(self._tensor, (rows.dense, *sparse, labels))))
        logits = outputs.logits.numpy(force=True)
        if mean is None or deviation is None:
            scores = to_scores(logits, self._settings)
        else:
            scores = (mean + deviation * outputs.logits).float().numpy(force=True)
        if outputs.losses is None:
            slopes = loss_slopes(self._settings.loss, logits, scores, labels)
        elif outputs.losses.ndim:
            slopes = np.ones(outputs.losses.shape, np.float32)
        elif rows.weights is None:  # a mean, as torch's losses give by default
            slopes = np.array(len(rows), np.float32)
        else:
            raise not_by_row()
        if rows.weights is not None:
            slopes *= rows.weights[:, None]
        slopes *= scale
        dense, used, by_embedding = step.backward(self._tensor(slopes))
        if scale != 1:
            dense, by_embedding = dense / scale, by_embedding / scale
        embeddings = by_embedding.numpy(force=True)
        # Squares are summed, since a gradient whose square overflows would ruin an optimizer's state too.
        total = outputs.root.sum().item() + (dense @ dense).item() + np.vdot(embeddings, embeddings)
        return Gradients(scores, dense, used, embeddings) if math.isfinite(total) else None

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


def to_scores(logits: np.ndarray, settings: TrainSettings) -> np.ndarray:
    return logits.copy() if settings.regression else np.ascontiguousarray(sigmoid(logits))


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
