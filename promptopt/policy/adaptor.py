"""The MLP between the frozen backbone and its frozen head: the only thing that is trained."""

from typing import Literal

import torch
from torch import Tensor, nn


class Adaptor(nn.Module):
    def __init__(
        self,
        inputs: int,
        hidden: int,
        outputs: int,
        init: Literal["zero", "paper"],
        generator: torch.Generator,
    ) -> None:
        """With `zero`, the output starts at exactly 0, so that the policy starts as its prior."""
        super().__init__()
        # skip_init leaves torch's global random state alone.
        self.first = nn.utils.skip_init(nn.Linear, inputs, hidden)
        self.last = nn.utils.skip_init(nn.Linear, hidden, outputs)
        gains, bias = ((1e-4, 1e-4), -1e-4) if init == "paper" else ((1.0, 0.0), 0.0)
        for layer, gain in zip((self.first, self.last), gains, strict=True):
            nn.init.xavier_uniform_(layer.weight, gain, generator)
            nn.init.constant_(layer.bias, bias)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.first(features).relu())
