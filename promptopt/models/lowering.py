"""Running a reader's linear layers in int8 on a CPU, if its features stay close to fp32's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from promptopt import onednn
from promptopt.models.model import Precision

log = logging.getLogger(__name__)

# On a CPU, converting the inputs of narrower layers than this takes longer than their products.
NARROWEST = 256
# The layers are quantised for the ranges that they meet on these texts.
CALIBRATION = (
    "The last train left before we had found the right platform, so we walked.",
    "Why does bread go stale faster in the fridge?",
    "Prices rose by 3.5% in March, officials in Nairobi said on Tuesday.",
    "loved it!! can't wait to go again :)",
    "Please reset my password; the link you sent has expired.",
    "A slow, clumsy and oddly moving story about two brothers.",
)
# The error in the features of these texts may be this fraction of the distance between them.
CHECKED = ("It was late and cold.", "Who won the first game?")
LARGEST_ERROR = 0.25


def reader_precision(model: Any) -> Precision:
    """Return the precision for a reader on its device. Masked and causal models have the fast path instead.

    A GPU gets fp32, since in bf16 a row's batch could change its label.
    """
    width = getattr(model.source.config, "hidden_size", 0)
    if width < NARROWEST or getattr(model, "kind", None) in ("masked", "causal"):
        return "fp32"
    return "int8" if model.device.type == "cpu" and onednn.cpu_has("avx2") and onednn.has_int8() else "fp32"


class LoweredLinear(nn.Module):
    """It stands in for a linear layer, and takes and gives fp32. It is quantised for its first input."""

    # T5 looks at the type of a layer's weight.
    weight = None

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.multiply: Callable[[Tensor], Tensor] | None = None
        self._build = partial(onednn.Int8Linear, layer.weight, layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        if self.multiply is None:
            self.multiply = self._build(tokens)
            del self._build
        return self.multiply(tokens).unflatten(0, x.shape[:-1])


def lower(model: nn.Module, read: Callable[[Sequence[str]], np.ndarray]) -> None:
    """Change the layers of the model's blocks in place. `read` gives the features of some texts."""
    blocks = tuple(f"{name}." for name, each in model.named_modules() if isinstance(each, nn.ModuleList))
    exact = {name: each for name, each in model.named_modules() if name.startswith(blocks)}
    lowered = {name: LoweredLinear(each) for name, each in exact.items() if isinstance(each, nn.Linear)}
    # T5 computes its approximation of GELU in eight passes. The exact function takes one.
    gelus = {name: nn.GELU() for name, each in exact.items() if type(each).__name__ == "NewGELUActivation"}
    wanted = read(CHECKED)
    _replace(model, {**lowered, **gelus})
    try:
        # Each layer is calibrated on the integer arithmetic before it, whose bits do not depend on the threads.
        read([" ".join(CALIBRATION)])
        _replace(model, {name: exact[name] for name, each in lowered.items() if each.multiply is None})
        error = float(np.linalg.norm(read(CHECKED) - wanted, axis=1).max() / np.linalg.norm(wanted[0] - wanted[1]))
    except (AttributeError, TypeError):  # The model reads a layer's weight itself.
        error = np.inf
    log.debug("In int8, the features are off by %.3f.", error)
    if not error <= LARGEST_ERROR:
        log.info("This model is not accurate in int8, so it runs in fp32.")
        _replace(model, {name: exact[name] for name in [*lowered, *gelus]})


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(each, LoweredLinear) for each in model.modules())


def _replace(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        model.set_submodule(name, layer)
