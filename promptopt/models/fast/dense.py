"""A frozen linear layer, with the activation or residual that follows it fused in where the CPU allows."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from promptopt import onednn
from promptopt.models.fast.int8 import MODE, Int8Linear


def _gelu_(x: Tensor) -> Tensor:
    """In place. A transposed view keeps torch from oneDNN, whose kernel for each batch size fragments the heap."""
    torch.ops.aten.gelu_(x.T)
    return x


def _tanh_gelu_(x: Tensor) -> Tensor:
    """GPT-2's activation, in place. On a CPU, writing its tanh as a sigmoid halves the time."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    slope = torch.tensor(2 * math.sqrt(2 / math.pi))
    for part in x.split(256):  # small enough to stay in the cache
        part.mul_(torch.addcmul(slope, part, part, value=0.044715 * slope.item()).mul_(part).sigmoid_())
    return x


# By the names in transformers' configs: the function, which may work in place, and oneDNN's post-op and algorithm.
ACTIVATIONS: dict[str | None, tuple[Callable[[Tensor], Tensor], str, str]] = {
    None: (lambda x: x, "none", ""),
    "gelu": (_gelu_, "gelu", "none"),
    "gelu_new": (_tanh_gelu_, "gelu", "tanh"),
    "gelu_pytorch_tanh": (_tanh_gelu_, "gelu", "tanh"),
    "relu": (torch.relu_, "relu", ""),
    "silu": (partial(functional.silu, inplace=True), "swish", ""),
}

# Prepacked weights are a second copy, which only small models can spare.
MAX_PREPACKED_PARAMETERS = 500_000_000


def can_prepack(model: torch.nn.Module) -> bool:
    """Prepacking gained 12% on a Xeon with AVX-512, and lost 20% on an EPYC without.

    Timing both on load would make the last bits of a score, and so a whole run, depend on the machine's load.
    """
    return (
        next(model.parameters()).device.type == "cpu"
        and onednn.has_avx512()
        and sum(parameter.numel() for parameter in model.parameters()) <= MAX_PREPACKED_PARAMETERS
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A weight that is kept in bf16 is widened only for the moment of an exact product."""
    return onednn.linear(x, weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype), bias)


class Dense:
    """A frozen linear layer and its activation."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None, prepack: bool) -> None:
        self.weight, self.bias = weight, bias  # [out, in], [out]
        self._activate, self._post_op, self._algorithm = ACTIVATIONS[activation]
        self._int8: Int8Linear | None = None
        prepack = prepack and weight.dtype == torch.float32
        self._packed = self._pack(torch.float32) if prepack else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x, None)

    def multiply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """The layer's output, plus `residual` if there is one. A layer with a residual has no activation."""
        if MODE.get() == "calibrate" and self._int8 is None:
            self._int8 = Int8Linear(self.weight, self.bias, x)
        int8 = self._int8 if MODE.get() == "int8" else None
        if int8 or self._packed is None:
            output = self._activate(int8(x) if int8 else linear(x, self.weight, self.bias))
        elif torch.is_autocast_enabled("cpu"):
            output = self._fused(x.bfloat16(), self._packed_bf16)
        elif residual is None:
            output = self._fused(x, self._packed)
        else:
            return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self._packed, self.bias, "add")
        if residual is None:
            return output
        return output.add_(residual) if output.dtype == residual.dtype else residual + output

    def _fused(self, x: Tensor, packed: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, packed, self.bias, self._post_op, [], self._algorithm)

    def _pack(self, dtype: torch.dtype) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.to(dtype).contiguous(), 1024)

    @cached_property
    def _packed_bf16(self) -> Tensor:
        return self._pack(torch.bfloat16)
