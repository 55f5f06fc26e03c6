"""`train.precision: auto`: in training, large linear layers multiply in bf16 where the hardware has it.

Autocast would also put a model's other operators into bf16, which can fail, or saturate a sigmoid. Here a
layer still takes and gives float32, so any model runs unchanged. The choice follows from the hardware and the
sizes, and never from a timing, so a worker makes the same one each time.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_NATIVE = ("avx512_bf16", "amx_bf16", "bf16")  # on x86, and on Arm
# Below these sizes, converting the numbers takes longer than the faster product saves.
_LEAST_WIDTH = 64
_LEAST_MULTIPLICATIONS = {"cpu": 1 << 22, "cuda": 1 << 30}


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(map(torch.cpu.get_capabilities().get, _NATIVE))


def speed_up_linear_layers(model: nn.Module, batch_size: int) -> None:
    """Only whole batches use bf16: on a CPU, torch compiles a kernel for each shape, and keeps a megabyte."""
    for layer in model.modules():
        is_plain = type(layer).forward is nn.Linear.forward and "forward" not in vars(layer)
        if is_plain and isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _LEAST_WIDTH:
            layer.forward = partial(_forward, layer, batch_size)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, batch_size: int, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if (
        layer.training
        and input.dtype == torch.float32
        and input.layout == torch.strided
        and not input.is_nested
    ):
        rows = input.shape[:-1].numel()
        if rows % batch_size == 0 and rows * weight.numel() >= _LEAST_MULTIPLICATIONS[input.device.type]:
            return linear(
                input.bfloat16(), weight.bfloat16(), bias if bias is None else bias.bfloat16()
            ).float()
    return linear(input, weight, bias)
