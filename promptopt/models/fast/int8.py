"""Matrix products in 8-bit integers on a CPU, through oneDNN.

A few channels of a transformer's states are far larger than the rest, and would take the whole range. So each channel's
mean is taken out, and half of its spread moves into the weights, as in SmoothQuant (Xiao et al. 2023). Each token and
each row of the weights then gets a scale of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from promptopt.models.interface import Input, Segment

CALIBRATION: list[Input] = [
    (Segment("text", text), Segment("prompt", prompt), Segment("answer"))
    for text in (
        "The last train left before we had found the right platform, so we walked.",
        "Why does bread go stale faster in the fridge?",
        "Prices rose by 3.5% in March, officials in Nairobi said on Tuesday.",
        "loved it!! can't wait to go again :)",
        "Please reset my password; the link you sent has expired.",
        "A slow, clumsy and oddly moving story about two brothers.",
    )
    for prompt in (" It is", " This was about")
]
MODE = ContextVar("mode", default="fp32")


@contextmanager
def mode(name: str) -> Iterator[None]:
    """`int8` switches the fast path's layers to integers, after `calibrate` has prepared them."""
    token = MODE.set(name)
    try:
        yield
    finally:
        MODE.reset(token)


def is_available() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_prepack")


def is_native() -> bool:
    """Without these instructions, sums of 8-bit products overflow, so the weights get only 7 bits."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_vnni", "avx_vnni"))


class Int8Linear:
    """A linear layer that is quantised for inputs like `sample`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, sample: Tensor) -> None:
        mean, weight = sample.mean(0), weight.float()
        spread = (sample - mean).square().mean(0).sqrt()
        smoothing = ((spread + spread.mean() + 1e-6) / (weight.square().mean(0).sqrt() + 1e-6)).sqrt()
        self._gain, self._offset = 1 / smoothing, -mean / smoothing
        self._bias = weight @ mean + (0 if bias is None else bias)
        weight = weight * smoothing
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / (127 if is_native() else 63)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        quantised = (weight / self._scales[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(quantised.to(torch.int8), None)
        self._sums = quantised.sum(1) * self._scales

    def __call__(self, x: Tensor) -> Tensor:
        x = torch.addcmul(self._offset, x, self._gain)
        low = x.amin(1, keepdim=True)
        steps = (x.amax(1, keepdim=True) - low).clamp_(min=1e-6) / 255
        # Unsigned, since oneDNN has no fast kernel for signed inputs. The conversion rounds down.
        quantised = torch.addcmul(0.5 - low / steps, x, 1 / steps, out=x).to(torch.uint8)
        found = torch.ops.onednn.qlinear_pointwise(
            quantised, 1.0, 0, self._packed, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, found, steps, out=found).addcmul_(low, self._sums)
