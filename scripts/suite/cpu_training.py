"""Faster ways to compute the same training steps of MPNet. Without them, SetFit takes twice as long on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch


def _places(lengths: list[int], width: int) -> torch.Tensor:
    """Where each text starts, when the texts fill rows of this width, longest first."""
    starts, used = [0] * len(lengths), list[int]()
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        row = next((row for row, filled in enumerate(used) if filled + lengths[text] <= width), len(used))
        if row == len(used):
            used.append(0)
        starts[text] = row * width + used[row]
        used[row] += lengths[text]
    return torch.tensor(starts)


def unpad(encoder: torch.nn.Module) -> None:
    """Several texts share a row, and each attends only to itself. The encoder sees only relative positions."""
    padded = encoder.forward

    def forward(states: torch.Tensor, attention_mask: torch.Tensor | None = None, **more: Any) -> Any:
        if attention_mask is None:
            return padded(states, **more)
        text, position = (attention_mask[:, 0, 0] == 0).nonzero(as_tuple=True)
        width = max(states.shape[1], 64)
        places = _places(text.bincount().tolist(), width)[text] + position
        owner = torch.full(((int(places.max()) // width + 1) * width,), -1).index_put((places,), text).view(-1, width)
        packed = states.new_zeros(owner.numel(), states.shape[2]).index_put((places,), states[text, position])
        apart = (owner[:, None, :, None] != owner[:, None, None, :]) * -1e9
        output = padded(packed.view(*owner.shape, -1), apart, **more)
        found = output.last_hidden_state.flatten(0, 1)[places]
        output.last_hidden_state = found.new_zeros(states.shape).index_put((text, position), found)
        return output

    encoder.forward = forward


def draw_dropout_with_numpy(model: torch.nn.Module) -> None:
    """torch's own masks take a fifth of a step."""
    random = np.random.default_rng(0)

    def dropout(layer: torch.nn.Dropout, x: torch.Tensor) -> torch.Tensor:
        if not layer.training:
            return x
        kept = random.integers(2**16, size=x.shape, dtype=np.uint16) >= int(layer.p * 2**16)
        return x * torch.from_numpy(kept) / (1 - layer.p)

    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.forward = partial(dropout, layer)
