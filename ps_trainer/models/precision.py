"""`train.precision: auto`: in training, large linear layers multiply in bf16 where the hardware has it.

Autocast would also put a model's other operators into bf16, which can fail, or saturate a sigmoid. Here a
layer still takes and gives float32, so any model runs unchanged. The choice follows from the hardware and the
batch, and never from a timing, so a worker makes the same one each time.
"""

from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ps_trainer.bfloat16 import narrow, widen
from ps_trainer.models.layers import Standardize

NAME = "auto_precision"  # of the model's attribute

_NATIVE = ("avx512_bf16", "amx_bf16", "bf16")  # on x86, and on Arm
# Below these sizes, converting the numbers takes longer than the faster product saves.
_LEAST_WIDTH = 64
_LEAST_MULTIPLICATIONS = {"cpu": 1 << 22, "cuda": 1 << 32}
_MOST_ROUNDING = 1 / 64  # of the range of a dense column's values


class AutoPrecision:
    """Takes over the `forward` of the model's linear layers. They stay in float32 unless `is_on`."""

    def __init__(self, model: nn.Module, batch_size: int, device: torch.device) -> None:
        self.is_on, self._batch_size, self._least = False, batch_size, _LEAST_MULTIPLICATIONS[device.type]
        layers = list(filter(_is_wide, model.modules())) if _has_native_bf16(device) else []
        for layer in layers:
            vars(layer)["forward"] = partial(self._forward, layer)
        self._sees_raw_values = bool(layers) and not any(
            isinstance(each, Standardize) for each in model.modules()
        )

    def suits(self, dense: np.ndarray) -> bool:
        """False if the layers may get dense values that bf16 would blur, such as years or latitudes."""
        if not self._sees_raw_values:
            return True
        rounding = np.abs(dense - widen(narrow(dense))).max(0)
        return bool((rounding <= _MOST_ROUNDING * np.ptp(dense, 0)).all())

    def _forward(self, layer: nn.Linear, input: Tensor) -> Tensor:
        weight, bias = layer.weight, layer.bias
        if self.is_on and input.dtype == torch.float32 and input.layout == torch.strided:
            # On a CPU torch compiles and keeps a kernel for each shape, so only whole batches use bf16.
            rows = input.numel() // layer.in_features
            if rows % self._batch_size == 0 and rows * weight.numel() >= self._least:
                return linear(
                    input.bfloat16(), weight.bfloat16(), bias if bias is None else bias.bfloat16()
                ).float()
        return linear(input, weight, bias)


def _has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, _NATIVE))


def _is_wide(layer: nn.Module) -> TypeGuard[nn.Linear]:
    if not isinstance(layer, nn.Linear) or getattr(layer.forward, "__func__", None) is not nn.Linear.forward:
        return False
    return min(layer.in_features, layer.out_features) >= _LEAST_WIDTH
