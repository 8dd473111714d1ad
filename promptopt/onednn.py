"""Frozen linear layers through oneDNN, on the CPUs where torch's usual library is far slower."""

import os
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN and torch's wrapper each keep a compiled kernel for 1,024 batch sizes, which comes to about 400 MB.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "16")


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


@cache
def beats_mkl() -> bool:
    """On an AMD core with AVX-512, MKL gave 58 GFLOP/s in fp32 and oneDNN gave 153."""
    return has_avx512() and str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear`. oneDNN's has no backward pass, and takes only plain fp32 tensors here."""
    plain = type(weight) in (Tensor, nn.Parameter) and x.dtype == weight.dtype == torch.float32
    frozen = not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
    if beats_mkl() and plain and frozen and x.is_cpu and x.dim() > 1 and not torch.is_autocast_enabled("cpu"):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def speed_up(model: nn.Module) -> None:
    """Change the model's linear layers in place. They keep their weights, and no copy is made."""
    for layer in model.modules():
        if beats_mkl() and type(layer) is nn.Linear:
            layer.__class__ = _Linear
