"""Frozen linear layers, which go through oneDNN where that is faster: in fp32, in bf16 and in 8-bit integers."""

import math
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

# oneDNN and torch's wrapper each keep a compiled kernel for 1,024 batch sizes, which comes to about 400 MB.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "16")
# Prepacked weights are a second copy, which only small models can spare.
MAX_PREPACKED_PARAMETERS = 500_000_000
# `int8` switches every `Dense` to integers, after a pass under `calibrate` has prepared them.
MODE = ContextVar("mode", default="fp32")


def cpu_has(*instructions: str) -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in instructions)


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def has_int8() -> bool:
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_prepack")
    return has_kernel and hasattr(torch.ops.quantized, "embedding_bag_byte_prepack")


def has_vnni() -> bool:
    """Without these instructions, sums of 8-bit products overflow, so the weights get only 7 bits."""
    return cpu_has("avx512_vnni", "avx_vnni")


@cache
def beats_mkl() -> bool:
    """On an AMD core with AVX-512, MKL gave 58 GFLOP/s in fp32 and oneDNN gave 153."""
    return has_avx512() and str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")


def can_prepack(model: nn.Module) -> bool:
    """Prepacking gained 12% on a Xeon with AVX-512, and lost 20% on an EPYC without.

    Timing both on load would make the last bits of a score, and so a whole run, depend on the machine's load.
    """
    weights = list(model.parameters())
    return weights[0].is_cpu and has_avx512() and sum(each.numel() for each in weights) <= MAX_PREPACKED_PARAMETERS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """This is `functional.linear`. oneDNN's has no backward pass, and takes only plain fp32 tensors here."""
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


def _gelu_(x: Tensor) -> Tensor:
    """It works in place. A transposed view keeps torch from oneDNN, whose many kernels fragment the heap."""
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


class Dense:
    """A frozen linear layer and its activation."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None, prepack: bool) -> None:
        self.weight = weight  # [out, in]
        self.bias = bias
        self._activate, self._post_op, self._algorithm = ACTIVATIONS[activation]
        self._int8: Int8Linear | None = None
        self._packed = self._pack(torch.float32) if prepack and weight.dtype == torch.float32 else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x, None)

    def multiply(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Return the layer's output, plus `residual` if there is one. A layer with a residual has no activation."""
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


class Int8Linear:
    """A linear layer that is quantised for inputs like `sample`.

    A few channels of a transformer's states are far larger than the rest, and would take the whole range. So each
    channel's mean is taken out, and half of its spread moves into the weights, as in SmoothQuant (Xiao et al. 2023).
    Each token and each row of the weights then gets a scale of its own.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, sample: Tensor) -> None:
        mean = sample.mean(0)
        spread = (sample - mean).square().mean(0).sqrt()
        scratch = weight.float().square()
        smoothing = ((spread + spread.mean() + 1e-6) / (scratch.mean(0).sqrt() + 1e-6)).sqrt()
        self._gain = 1 / smoothing
        self._offset = -mean / smoothing
        self._bias = torch.mul(weight, mean, out=scratch).sum(1) + (0 if bias is None else bias)
        smoothed = torch.mul(weight, smoothing, out=scratch)
        largest = torch.maximum(smoothed.amax(1), -smoothed.amin(1))
        self._scales = largest.clamp(min=1e-12) / (127 if has_vnni() else 63)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        quantised = smoothed.div_(self._scales[:, None]).round_()
        self._packed = torch.ops.onednn.qlinear_prepack(quantised.to(torch.int8), None)
        self._sums = quantised.sum(1) * self._scales

    def __call__(self, x: Tensor) -> Tensor:
        # In one pass, this gives each token's unsigned bytes, and after them its step and its lowest value in fp32.
        tokens = torch.ops.quantized.embedding_bag_byte_prepack(torch.addcmul(self._offset, x, self._gain))
        quantised = tokens[:, :-8].contiguous()
        steps, low = tokens[:, -8:].flatten().view(torch.float32).view(-1, 2).split(1, 1)
        found = torch.ops.onednn.qlinear_pointwise(
            quantised, 1.0, 0, self._packed, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self._bias, found, steps, out=found).addcmul_(low, self._sums)
