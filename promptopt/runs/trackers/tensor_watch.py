"""Statistics of the trainable tensors, cheap enough to take at every step."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

QUANTILES = {"q05": 0.05, "q25": 0.25, "q50": 0.5, "q75": 0.75, "q95": 0.95}
SAMPLE_SIZE = 16_384


class TensorWatch:
    """Remembers each tensor's last value, to measure how far an update moved it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._previous = {name: _flat(tensor).clone() for name, tensor in tensors.items()}

    def scalars(self, tensors: Mapping[str, Tensor]) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for name, tensor in tensors.items():
            values = _flat(tensor)
            if not len(values):
                continue
            mean = values.mean()
            found = {"mean": mean.item(), "std": (values - mean).square_().mean().sqrt().item()}
            found |= _quantiles(values)
            if (previous := self._previous.get(name)) is not None:
                found["update"] = previous.sub_(values).norm().item()
                previous.copy_(values)
            scalars |= {f"tensors/{name}/{statistic}": value for statistic, value in found.items()}
        return scalars


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().float().flatten()


def _quantiles(values: Tensor) -> dict[str, float]:
    """Exact for a small tensor. A large one is strided, as drawing from it would disturb the run's seed."""
    stride = math.ceil(len(values) / SAMPLE_SIZE)
    # A stride that shared a factor with a matrix's width would visit only some of its columns.
    while math.gcd(stride, len(values)) != 1:
        stride += 1
    found = np.quantile(values[::stride].cpu().numpy(), list(QUANTILES.values()))
    return dict(zip(QUANTILES, found.tolist(), strict=True))
