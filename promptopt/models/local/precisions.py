"""Which lower precisions a device runs natively, and keeping a bf16 checkpoint as narrow as it came."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from promptopt.errors import UserError
from promptopt.models.fast import int8
from promptopt.models.fast.dense import linear
from promptopt.models.interface import Precision

# On a CPU, converting the inputs of narrower layers than this takes longer than their products.
NARROWEST = 256


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(False)
    return device.type == "cpu" and any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def lower_precisions(device: torch.device, width: int) -> tuple[Precision, ...]:
    """In the order in which to try them, for a model with hidden states of this width."""
    if device.type == "cuda":
        return ("bf16", "tf32") if has_bf16(device) else ()
    native: dict[Precision, bool] = {"bf16": has_bf16(device), "int8": int8.is_native() and int8.is_available()}
    return tuple(name for name in native if native[name] and device.type == "cpu" and width >= NARROWEST)


def rough_precisions(device: torch.device, width: int) -> tuple[Precision, ...]:
    """With only AVX2, int8 is still about 1.5 times as fast as fp32, but its weights have 7 bits."""
    lower = lower_precisions(device, width)
    has_int8 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx2") and int8.is_available()
    return lower or (("int8",) if has_int8 and width >= NARROWEST else ())


def widen_all_but_linear_layers(model: Any) -> None:
    """Those hold nearly all the weights. The model then computes in fp32, exactly as if it had been loaded so."""
    layers = [each for each in model.modules() if type(each) is nn.Linear and each is not model.get_output_embeddings()]
    narrow = {id(layer.weight) for layer in layers}
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point() and id(tensor) not in narrow:
            tensor.data = tensor.data.float()
    for layer in layers:
        layer.forward = partial(linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


def check_precision(asked: str, device: torch.device) -> None:
    if asked == "int8" and not (device.type == "cpu" and int8.is_available()):
        raise UserError("task_lm.precision=int8 is for CPUs, with a build of torch that has oneDNN. Set it to auto.")


@contextmanager
def computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    """Whatever the host program has set. cuDNN's attention is off, since it builds a plan for every new shape."""
    with ExitStack() as stack:
        if device.type == "cuda":
            cuda = torch.backends.cuda
            stack.callback(setattr, cuda.matmul, "fp32_precision", cuda.matmul.fp32_precision)
            stack.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
            cuda.enable_cudnn_sdp(False)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"), int8.mode(precision):
            yield
