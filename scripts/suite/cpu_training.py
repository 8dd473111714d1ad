"""Faster ways to compute the training steps of MPNet. Without them, SetFit takes over twice as long on a CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput


def unpad(encoder: Any) -> None:
    """Only attention sees the padding."""
    padded = encoder.forward

    def forward(states: torch.Tensor, attention_mask: torch.Tensor | None = None, **more: Any) -> Any:
        if attention_mask is None:
            return padded(states, **more)
        real, bias = attention_mask[:, 0, 0] == 0, encoder.compute_position_bias(states) + attention_mask

        def pad(rows: torch.Tensor) -> torch.Tensor:
            return rows.new_zeros(states.shape).index_put_((real,), rows)

        x = states[real]
        for layer in encoder.layer:
            block, own = layer.attention, layer.attention.attn
            split = (own.num_attention_heads, -1)
            q, k, v = (pad(part(x)).unflatten(2, split).transpose(1, 2) for part in (own.q, own.k, own.v))
            read = own.dropout((q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1)) @ v
            x = block.LayerNorm(block.dropout(own.o(read.transpose(1, 2).flatten(2)[real])) + x)
            x = layer.output(layer.intermediate(x), x)
        return BaseModelOutput(pad(x))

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


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.factors = x.detach().numpy(), weight.detach().numpy()
        return torch.from_numpy(context.factors[0] @ context.factors[1].T)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = context.factors
        del context.factors
        return torch.from_numpy(gradient.numpy() @ weight), torch.from_numpy(gradient.numpy().T @ x)


def multiply_with_numpy(encoder: torch.nn.Module) -> None:
    """In fp32 on an AMD CPU, this saves a seventh of a step."""

    def linear(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
        return _Product.apply(x.flatten(0, -2), layer.weight).unflatten(0, x.shape[:-1]) + layer.bias

    for layer in encoder.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(linear, layer)


class PairLoss(torch.nn.Module):
    """SetFit's loss, with one pass for both sides of the pairs, and for each text that is in several of them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, sides: list[dict[str, Any]], labels: torch.Tensor) -> torch.Tensor:
        pad = self.model.tokenizer.pad_token_id
        rows = pad_sequence([row for side in sides for row in side["input_ids"]], batch_first=True, padding_value=pad)
        ids, places = rows.unique(dim=0, return_inverse=True)
        vectors = self.model({"input_ids": ids, "attention_mask": (ids != pad).long()})["sentence_embedding"]
        return functional.mse_loss(functional.cosine_similarity(*vectors[places].chunk(2)), labels.float().view(-1))
