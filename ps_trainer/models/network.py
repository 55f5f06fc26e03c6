"""Runs a model on arrays: scores for serving, gradients for training."""

import math
from contextlib import nullcontext
from itertools import compress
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
from ps_trainer.strategies import STRATEGIES

CPU = torch.device("cpu")

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Loss scales, tried in turn until no float16 gradient overflows. A scale that adapted over time would have
# to be checkpointed. The loss is a sum over rows and not a mean, so these are lower than is usual.
_FP16_SCALES = (64.0, 1.0, 1 / 64, 1 / 4096)


class Gradients(NamedTuple):
    """The gradients of the weighted sum of the rows' losses. No array shares memory with the model."""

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
        self._own_loss = getattr(model, "loss", None)
        self._label_scale = model.get_submodule(label_scale.NAME) if config.choices.scale_labels else None
        self._mode = ""
        self.state = DenseState(self._model)

    def score(
        self, dense: np.ndarray, embeddings: np.ndarray, lengths: np.ndarray, stats: np.ndarray | None = None
    ) -> np.ndarray:
        """The scores as serving computes them: float32 [rows, labels]."""
        if not len(dense):
            return np.empty((0, len(self._schema.labels)), np.float32)
        self._enter("score")
        with torch.no_grad():
            output = self._model(self._batch(dense, embeddings, lengths, stats))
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
            before = self.state.buffers()
            for scale in _FP16_SCALES if self._settings.precision == "fp16" else (1.0,):
                torch.default_generator.manual_seed(seed % 2**64)
                if self._device.type == "cuda":
                    torch.cuda.manual_seed(seed % 2**64)
                batch = self._batch(rows.dense, embeddings, lengths, stats)
                gradients = self._gradients(rows, batch, trainable, scale)
                # A buffer may hold infinities by design, as a mask does, but it may not gain any.
                if gradients and np.isfinite(self.state.buffers()).sum() >= np.isfinite(before).sum():
                    return gradients
                self.state.load_buffers(before)
        return None

    def share_batch_norm(self, is_shared: bool) -> None:
        for layer in self._batch_norms:
            layer.is_shared = is_shared

    def _gradients(self, rows: Rows, batch: Batch, trainable: np.ndarray, scale: float) -> Gradients | None:
        leaves = [batch.embeddings.requires_grad_(), *compress(self.state.parameters, trainable)]
        half = _HALF_TYPES.get(self._settings.precision)
        with torch.autocast(self._device.type, half) if half else nullcontext():
            output = self._model(batch)
        root = to_logits(output, len(rows), self._schema)  # where the backward pass starts
        logits = root.numpy(force=True)
        scores, labels = to_scores(logits, self._settings), rows.labels
        if isinstance(self._label_scale, label_scale.LabelScale):
            scores = self._label_scale(root.detach()).numpy(force=True)
            labels = self._label_scale.standardize(self._tensor(labels))
        if callable(self._own_loss):
            root = _row_losses(self._own_loss(output.float(), self._tensor(labels).view(output.shape)), rows)
            slopes = np.ones(root.shape, np.float32)
        else:
            slopes = loss_slopes(self._settings.loss, logits, scores, labels)
        found: tuple[Tensor | None, ...] = (None,) * len(leaves)
        if root.requires_grad:
            # The backward pass starts from a scalar: passing `grad_outputs` makes torch import sympy.
            weighted = slopes if rows.weights is None else slopes * rows.weights[:, None]
            total = (root * self._tensor(weighted * scale)).sum()
            found = torch.autograd.grad(total, leaves, allow_unused=True)

        offsets, used = self.state.offsets, np.zeros(len(trainable), bool)
        dense = torch.zeros_like(self.state.weights)
        for index, gradient in zip(trainable.nonzero()[0].tolist(), found[1:], strict=True):
            if gradient is not None:
                dense[offsets[index] : offsets[index + 1]] = gradient.to_dense().ravel()
                used[index] = True
        sparse = (
            (torch.zeros_like(leaves[0]) if found[0] is None else found[0]).contiguous().numpy(force=True)
        )
        if scale != 1:
            dense, sparse = dense / scale, sparse / scale
        # Squares are summed, since a gradient whose square overflows would ruin an optimizer's state too.
        is_finite = math.isfinite(root.detach().sum() + dense @ dense + float(np.vdot(sparse, sparse)))
        return Gradients(scores, dense, used, sparse) if is_finite else None

    def _enter(self, mode: str) -> None:
        """Puts the model into a mode. That walks all its modules, so it is done only on a change."""
        if mode != self._mode:
            self._mode = mode
            self._model.train(mode != "score")
            if mode == "learn from one row":  # one row has no variance, so BatchNorm uses its running one
                for layer in self._model.modules():
                    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                        layer.eval()

    def _batch(self, dense: np.ndarray, *sparse: np.ndarray | None) -> Batch:
        # The dense values are copied, since a model may change them in place and the caller reuses them.
        return Batch(
            self._schema, *(self._tensor(each) for each in (dense.copy(), *sparse) if each is not None)
        )

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._device == CPU else tensor.pin_memory().to(self._device, non_blocking=True)


def to_logits(output: object, rows: int, schema: Schema) -> Tensor:
    """What a model returned, as float32 [rows, labels]."""
    shape = (rows, len(schema.labels))
    if isinstance(output, Tensor):
        if output.shape == shape:
            return output.float()
        if shape[1] == 1 and (output.shape == (rows,) or (rows == 1 and output.ndim == 0)):  # squeezed
            return output.float().reshape(shape)
    returned = f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    raise UserError(
        f"model.name: forward returned {returned} for {rows} rows. It must return a tensor of shape "
        f"{list(shape)}: for each row, one logit for each of data.label ({', '.join(schema.labels)})"
    )


def to_scores(logits: np.ndarray, settings: TrainSettings) -> np.ndarray:
    return logits.copy() if settings.regression else np.ascontiguousarray(sigmoid(logits))


def _row_losses(losses: object, rows: Rows) -> Tensor:
    """What a model's own loss returned, as [rows, any]."""
    if isinstance(losses, Tensor):
        if losses.ndim == 0 and rows.weights is None:  # a mean, as torch's losses give by default
            return losses.expand(len(rows), 1)
        if losses.shape[:1] == (len(rows),):
            return losses.reshape(len(rows), -1)
    raise UserError(
        "model.name: loss(logits, labels) must return a tensor with one loss for each row, such as "
        'reduction="none" gives. Their mean will do only if rows are neither weighted nor sampled'
    )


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
