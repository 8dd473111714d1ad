"""One forward pass for many model families, over a flat list of tokens, with no padding and no unread work.

A family that is not named here takes the plain path. One that is here is checked against its own forward on load.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from promptopt.onednn import ACTIVATIONS, Dense, can_prepack

Layer = Callable[[Tensor], Tensor]
# (layer, queries, keys, values) -> attended; each is [tokens, heads, head_dim]. This decides who sees whom.
# In the last layer there are queries for the read tokens only.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Block:
    """The layers of one transformer block."""

    query: Dense
    key: Dense
    value: Dense
    scale: float
    attention_output: Dense
    attention_norm: Layer
    up: Dense
    down: Dense
    feed_forward_norm: Layer
    gate: Dense | None = None
    # Cosines and sines, [positions, head_dim].
    rotary: tuple[Tensor, Tensor] | None = None
    # Applied to each head, before the rotation.
    query_norm: Layer | None = None
    key_norm: Layer | None = None
    # Applied to the outputs of attention and of the feed-forward block, before they join the residual.
    output_norms: tuple[Layer, Layer] | None = None
    # In a masked model, how far a token sees to each side.
    window: int | None = None


@dataclass(frozen=True)
class Network:
    """The parts of a model that the fast path runs."""

    embed: Callable[[Tensor, Tensor], Tensor]  # token ids, positions from 0
    blocks: list[Block]
    head: Layer  # all between the last block and the output embedding
    head_dim: int
    norm_first: bool
    # A causal model's sliding window. The fast path has none, so it serves only rows up to this length.
    longest: float = math.inf


def run(
    network: Network,
    ids: Sequence[int],
    positions: Sequence[int],
    reads: Sequence[int],
    attend: Attend,
    fold: bool = False,
) -> Tensor:
    """Return [reads, width]: the last block's output at the tokens that are read.

    `fold` spares the last layer its keys and values. It has no effect with rotary positions.
    """
    device = network.blocks[0].query.weight.device
    # Until the first attention, a token's state depends on its id and position alone, and an example's
    # tokens recur with every prompt. `spread` maps each token to its distinct state.
    distinct, inverse = np.unique(np.asarray(ids) << 32 | np.asarray(positions), return_inverse=True)
    spread: Tensor | None = torch.as_tensor(inverse, device=device)
    places = torch.as_tensor(distinct & 0xFFFFFFFF, device=device)
    read = torch.as_tensor(reads, device=device)
    x = network.embed(torch.as_tensor(distinct >> 32, device=device), places)

    for layer, block in enumerate(network.blocks):
        normed = block.attention_norm(x) if network.norm_first else x
        if fold and block.rotary is None and block is network.blocks[-1] and spread is None:
            attended = _attend_folded(network, block, normed, read, partial(attend, layer))
            return _finish(network, block, x[read], attended)
        keys = _rotate(block, block.key_norm, _heads(network, block.key(normed)), places)
        values = _heads(network, block.value(normed))
        if spread is not None:
            keys = keys.index_select(0, spread)
            values = values.index_select(0, spread)
        if block is network.blocks[-1]:
            rows = read if spread is None else spread[read]
            x = x[rows]
            normed = normed[rows]
            places = places[rows]
            spread = None
        queries = _rotate(block, block.query_norm, _heads(network, block.query(normed)), places)
        if spread is not None:
            x, queries, places = (tensor.index_select(0, spread) for tensor in (x, queries, places))
            spread = None
        attended = attend(layer, queries, keys, values)
        x = _finish(network, block, x, attended.flatten(1))
    return x


def _attend_folded(network: Network, block: Block, x: Tensor, read: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """Attention on the states themselves, with the key and value weights applied on the side of the few queries.

    A key's bias adds the same to all of a query's logits, so it drops out.
    """
    to_keys, to_values = (
        dense.weight.float().unflatten(0, (-1, network.head_dim)) for dense in (block.key, block.value)
    )
    queries = torch.einsum("rhd,hdw->rhw", _heads(network, block.query(x[read])), to_keys)
    attended = torch.einsum("rhw,hdw->rhd", attend(queries, x[:, None], x[:, None]), to_values).flatten(1)
    return attended if block.value.bias is None else attended + block.value.bias


def _heads(network: Network, x: Tensor) -> Tensor:
    return x.unflatten(1, (-1, network.head_dim))


def _rotate(block: Block, norm: Layer | None, x: Tensor, positions: Tensor) -> Tensor:
    x = norm(x) if norm else x
    if block.rotary is None:
        return x
    cosines, sines = (table[positions, None].to(x.dtype) for table in block.rotary)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], dim=-1).mul_(sines).addcmul_(x, cosines)


def _finish(network: Network, block: Block, x: Tensor, attended: Tensor) -> Tensor:
    norms = block.output_norms
    x = x + norms[0](block.attention_output(attended)) if norms else block.attention_output.multiply(attended, x)
    x = x if network.norm_first else block.attention_norm(x)
    normed = block.feed_forward_norm(x) if network.norm_first else x
    inner = block.up(normed) if block.gate is None else block.up(normed).mul_(block.gate(normed))
    x = x + norms[1](block.down(inner)) if norms else block.down.multiply(inner, x)
    return x if network.norm_first else block.feed_forward_norm(x)


def describe(model: Any, max_length: int) -> Network | None:
    config = model.config
    family = _FAMILIES.get(config.model_type)
    if family is None:
        return None
    names = ("hidden_activation", "hidden_act", "activation_function", "activation")
    activation = next(getattr(config, name) for name in names if getattr(config, name, None))
    if activation not in ACTIVATIONS:
        return None
    prepack = can_prepack(model)

    def dense(layer: Any, activate: bool = False, part: slice = slice(None)) -> Dense:
        weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # GPT-2's Conv1D
        bias = None if layer.bias is None else layer.bias[part]
        return Dense(weight[part], bias, activation if activate else None, prepack)

    return family(model, dense, max_length)


def _bert(model: Any, dense: Callable[..., Dense], max_length: int) -> Network:
    embeddings = model.base_model.embeddings
    if hasattr(model, "lm_head"):  # RoBERTa, whose positions start after the padding index
        head = nn.Sequential(model.lm_head.dense, nn.GELU(), model.lm_head.layer_norm)
        first = embeddings.padding_idx + 1
    else:
        head = model.cls.predictions.transform
        first = 0
    head_dim = model.config.hidden_size // model.config.num_attention_heads
    blocks = [
        Block(
            query=dense(layer.attention.self.query),
            key=dense(layer.attention.self.key),
            value=dense(layer.attention.self.value),
            scale=head_dim**-0.5,
            attention_output=dense(layer.attention.output.dense),
            attention_norm=layer.attention.output.LayerNorm,
            up=dense(layer.intermediate.dense, activate=True),
            down=dense(layer.output.dense),
            feed_forward_norm=layer.output.LayerNorm,
        )
        for layer in model.base_model.encoder.layer
    ]

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        return embeddings(input_ids=ids[None], token_type_ids=0 * ids[None], position_ids=positions[None] + first)[0]

    return Network(embed, blocks, head, head_dim, norm_first=False)


def _distilbert(model: Any, dense: Callable[..., Dense], max_length: int) -> Network:
    head_dim = model.config.dim // model.config.n_heads
    blocks = [
        Block(
            query=dense(layer.attention.q_lin),
            key=dense(layer.attention.k_lin),
            value=dense(layer.attention.v_lin),
            scale=head_dim**-0.5,
            attention_output=dense(layer.attention.out_lin),
            attention_norm=layer.sa_layer_norm,
            up=dense(layer.ffn.lin1, activate=True),
            down=dense(layer.ffn.lin2),
            feed_forward_norm=layer.output_layer_norm,
        )
        for layer in model.base_model.transformer.layer
    ]

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        return model.base_model.embeddings(input_ids=ids[None], position_ids=positions[None])[0]

    head = nn.Sequential(model.vocab_transform, model.activation, model.vocab_layer_norm)
    return Network(embed, blocks, head, head_dim, norm_first=False)


def _gpt2(model: Any, dense: Callable[..., Dense], max_length: int) -> Network:
    base = model.base_model
    width = model.config.hidden_size
    blocks = [
        Block(
            query=dense(layer.attn.c_attn, part=slice(0, width)),
            key=dense(layer.attn.c_attn, part=slice(width, 2 * width)),
            value=dense(layer.attn.c_attn, part=slice(2 * width, None)),
            scale=layer.attn.scaling,
            attention_output=dense(layer.attn.c_proj),
            attention_norm=layer.ln_1,
            up=dense(layer.mlp.c_fc, activate=True),
            down=dense(layer.mlp.c_proj),
            feed_forward_norm=layer.ln_2,
        )
        for layer in base.h
    ]

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        return base.wte(ids) + base.wpe(positions)

    return Network(embed, blocks, base.ln_f, base.h[0].attn.head_dim, norm_first=True)


def _modernbert(model: Any, dense: Callable[..., Dense], max_length: int) -> Network:
    base = model.base_model
    config = model.config
    width = config.hidden_size
    inner = config.intermediate_size
    blocks = [
        Block(
            query=dense(layer.attn.Wqkv, part=slice(0, width)),
            key=dense(layer.attn.Wqkv, part=slice(width, 2 * width)),
            value=dense(layer.attn.Wqkv, part=slice(2 * width, None)),
            scale=layer.attn.head_dim**-0.5,
            attention_output=dense(layer.attn.Wo),
            attention_norm=layer.attn_norm,
            gate=dense(layer.mlp.Wi, activate=True, part=slice(0, inner)),
            up=dense(layer.mlp.Wi, part=slice(inner, None)),
            down=dense(layer.mlp.Wo),
            feed_forward_norm=layer.mlp_norm,
            rotary=rotary,
            window=layer.attn.sliding_window and config.sliding_window,
        )
        for layer, rotary in zip(base.layers, _rotaries(model, max_length), strict=True)
    ]

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        return base.embeddings(input_ids=ids)

    head = nn.Sequential(base.final_norm, model.head)
    return Network(embed, blocks, head, base.layers[0].attn.head_dim, norm_first=True)


def _llama(model: Any, dense: Callable[..., Dense], max_length: int) -> Network:
    """Qwen3 adds norms on the queries and keys, and Gemma 3 also on the outputs."""
    base = model.base_model
    blocks = []
    for layer, rotary in zip(base.layers, _rotaries(model, max_length), strict=True):
        attention = layer.self_attn
        sandwich = hasattr(layer, "pre_feedforward_layernorm")
        block = Block(
            query=dense(attention.q_proj),
            key=dense(attention.k_proj),
            value=dense(attention.v_proj),
            scale=attention.scaling,
            attention_output=dense(attention.o_proj),
            attention_norm=layer.input_layernorm,
            up=dense(layer.mlp.up_proj),
            gate=dense(layer.mlp.gate_proj, activate=True),
            down=dense(layer.mlp.down_proj),
            feed_forward_norm=layer.pre_feedforward_layernorm if sandwich else layer.post_attention_layernorm,
            rotary=rotary,
            query_norm=getattr(attention, "q_norm", None),
            key_norm=getattr(attention, "k_norm", None),
            output_norms=(layer.post_attention_layernorm, layer.post_feedforward_layernorm) if sandwich else None,
        )
        blocks.append(block)

    def embed(ids: Tensor, positions: Tensor) -> Tensor:
        return base.embed_tokens(ids)

    longest = getattr(model.config, "sliding_window", None) or math.inf
    return Network(embed, blocks, base.norm, base.layers[0].self_attn.head_dim, norm_first=True, longest=longest)


def _rotaries(model: Any, max_length: int) -> list[tuple[Tensor, Tensor]]:
    """Return each layer's tables. In some families, local and global layers turn at different rates."""
    base = model.base_model
    positions = torch.arange(max_length, device=model.device)[None]
    by_type = "layer_type" in inspect.signature(base.rotary_emb.forward).parameters
    kinds = [(kind,) for kind in model.config.layer_types] if by_type else [()] * len(base.layers)
    tables = {kind: base.rotary_emb(positions.float(), positions, *kind) for kind in set(kinds)}
    return [(tables[kind][0][0], tables[kind][1][0]) for kind in kinds]


_FAMILIES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert"], _bert),
    "distilbert": _distilbert,
    "modernbert": _modernbert,
    "gpt2": _gpt2,
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"], _llama),
}
