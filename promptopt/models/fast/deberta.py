"""DeBERTa's attention to relative positions, for only the distances that a batch has."""

from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def shorten_positions(model: nn.Module) -> None:
    """transformers multiplies every token by all 512 distances, which can double the time of a short text."""
    for layer in model.modules():
        if hasattr(layer, "disentangled_attention_bias") and hasattr(layer, "pos_ebd_size"):
            vars(layer)["disentangled_attention_bias"] = partial(_bias, layer)


def _bias(layer: Any, query: Tensor, key: Tensor, distances: Tensor | None, table: Tensor, scale: int) -> Any:
    """The table is centred on distance 0, and no distance's bucket is farther from there than the distance itself."""
    # An exported graph must serve any length.
    if not torch.compiler.is_exporting() and (span := key.shape[-2]) < (centre := layer.pos_ebd_size) // 2:
        layer, table = copy(layer), table[centre - span : centre + span]
        layer.pos_ebd_size = span
    return type(layer).disentangled_attention_bias(layer, query, key, distances, table, scale)
