"""A linear layer that may have no inputs, as in a job without dense features."""

from torch import nn


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if self.in_features:
            super().reset_parameters()
        elif self.bias is not None:  # torch would warn of the empty weights
            nn.init.zeros_(self.bias)
