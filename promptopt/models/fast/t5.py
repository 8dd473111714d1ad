"""T5's decoder for its first token alone, which is where a label word is read.

With one query, the keys and values of cross-attention need not be computed for each of the encoder's tokens. The key
weights are folded into the query, and the value weights are applied once, to the weighted sum of the encoder's states.
"""

from typing import Any

import torch
from torch import Tensor


def first_state(model: Any, starts: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
    """[rows, width]: the output layer's input. `encoded` is [rows, tokens, width], and `starts` has a token a row."""
    decoder = model.get_decoder()
    state = decoder.embed_tokens(starts)
    for own, cross, feed_forward in (block.layer for block in decoder.block):
        # A lone token attends only to itself.
        state = state + own.SelfAttention.o(own.SelfAttention.v(own.layer_norm(state)))
        state = feed_forward(state + _attended(cross.EncDecAttention, cross.layer_norm(state), encoded, mask))
    state = decoder.final_layer_norm(state)
    return state * model.model_dim**-0.5 if model.config.scale_decoder_outputs else state


def _attended(attention: Any, state: Tensor, encoded: Tensor, mask: Tensor) -> Tensor:
    heads = attention.n_heads
    keys, values = (layer.weight.unflatten(0, (heads, -1)) for layer in (attention.k, attention.v))
    queries = torch.einsum("rhk,hkw->rhw", attention.q(state).unflatten(1, (heads, -1)), keys)
    shares = (queries @ encoded.mT).float().masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1)
    return attention.o(torch.einsum("rhw,hkw->rhk", shares @ encoded, values).flatten(1))
