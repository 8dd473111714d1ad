"""One forward pass over a flat list of tokens, with no padding and no work whose result is never read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from promptopt.models.fast.architectures import Block, Layer, Network

Item = TypeVar("Item")

# (layer, queries, keys, values) -> attended; each is [tokens, heads, head_dim]. This decides who sees whom.
# In the last layer there are queries for the read tokens only.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def run(
    network: Network,
    ids: Sequence[int],
    positions: Sequence[int],
    reads: Sequence[int],
    attend: Attend,
    fold: bool = False,
) -> Tensor:
    """[reads, width]: the last block's output at the tokens that are read.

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
            keys, values = keys.index_select(0, spread), values.index_select(0, spread)
        if block is network.blocks[-1]:
            rows = read if spread is None else spread[read]
            x, normed, places, spread = x[rows], normed[rows], places[rows], None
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


def by_length(order: Iterable[int], length: Callable[[int], int], limit: int) -> Iterator[list[int]]:
    """Batches of rows that come shortest first. One also ends where padding would cost more than another pass does."""
    for rows in by_tokens(order, length, limit):
        batch, padding = rows[:1], 0
        for row in rows[1:]:
            if (padding := padding + len(batch) * (length(row) - length(batch[-1]))) > limit // 12:
                yield batch
                batch, padding = [], 0
            batch.append(row)
        yield batch


def by_tokens(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive batches of at most `limit` tokens, or of one item where it alone is larger."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size(item)
    if batch:
        yield batch
