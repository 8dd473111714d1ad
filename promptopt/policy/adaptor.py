"""The MLP between the frozen backbone and its frozen head: the only thing that is trained."""

from typing import Literal

import torch
from torch import Tensor, nn


class Adaptor(nn.Module):
    """Two linear layers, and a value head for the learners that need one."""

    def __init__(
        self,
        inputs: int,
        hidden: int,
        outputs: int,
        init: Literal["zero", "paper"],
        generator: torch.Generator,
        value_head: bool = False,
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
        self.value = nn.utils.skip_init(nn.Linear, hidden, 1) if value_head else None
        for parameter in self.value.parameters() if self.value else ():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.first(features).relu())

    def values(self, features: Tensor) -> Tensor:
        """The reward expected from each state on. Without a value head, it is 0."""
        if self.value is None:
            return features.new_zeros(features.shape[:-1])
        return self.value(self.first(features).relu())[..., 0]
