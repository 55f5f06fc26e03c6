"""A linear layer that trains faster on a CPU than torch's own."""

from typing import Any

import torch
from torch import Tensor, nn

_LARGE_PRODUCT = 2_000_000  # multiplications; below this, the detour through Python costs more than it saves


class Linear(nn.Linear):
    """`nn.Linear`, with large float32 products computed by NumPy while training on one CPU thread.

    NumPy's BLAS uses AVX-512 on any processor that has it; torch's is slower on those of AMD.
    """

    def reset_parameters(self) -> None:
        if self.in_features:
            super().reset_parameters()
        elif self.bias is not None:  # a job with no dense features, about which torch would warn
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if (
            self.training
            and input.is_cpu
            and input.ndim == 2
            and input.numel() * self.out_features >= _LARGE_PRODUCT
            and torch.get_num_threads() == 1
            and not torch.is_autocast_enabled("cpu")
        ):
            output = _Product.apply(input, self.weight)
            return output if self.bias is None else output.add_(self.bias)
        return super().forward(input)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(input, weight)
        return torch.from_numpy(input.numpy() @ weight.numpy().T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, weight = context.saved_tensors
        for_input, for_weight = context.needs_input_grad
        values = gradient.numpy()
        return (
            torch.from_numpy(values @ weight.numpy()) if for_input else None,
            torch.from_numpy(values.T @ input.numpy()) if for_weight else None,
        )
