"""The fast path for causal models: a shared start runs once, and what follows it runs as a trie."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from promptopt.models.encoding import Row, Tokens
from promptopt.models.fast.architectures import Network
from promptopt.models.fast.forward import by_tokens, run

# Attention within a trie is quadratic, so unrelated rows go to a new one past this many tokens.
TRIE_TOKENS = 96


@dataclass
class Trie:
    """The tokens after `prefix`, in depth-first order: token j is an ancestor of those in [j, ends[j])."""

    prefix: Tokens
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    reads: dict[int, int] = field(default_factory=dict)  # token -> its place among the reads
    row_reads: dict[int, list[int]] = field(default_factory=dict)  # row -> the places of its reads
    _path: list[int] = field(default_factory=list)

    def overlap(self, row: Row) -> int:
        """How many tokens after the prefix the row shares with the row added last."""
        pairs = enumerate(zip(self._path, row.ids[row.shared :], strict=False))
        longest = min(len(self._path), len(row.ids) - row.shared)
        return next((depth for depth, (node, token) in pairs if self.ids[node] != token), longest)

    def add(self, index: int, row: Row) -> None:
        del self._path[self.overlap(row) :]
        for position in range(row.shared + len(self._path), len(row.ids)):
            self._path.append(len(self.ids))
            self.ids.append(row.ids[position])
            self.positions.append(position)
            self.ends.append(0)
        for node in self._path:
            self.ends[node] = len(self.ids)
        nodes = [self._path[read - row.shared] for read in row.reads]
        self.row_reads[index] = [self.reads.setdefault(node, len(self.reads)) for node in nodes]

    def mask(self) -> np.ndarray:
        """[tokens, prefix + tokens]: 0 where the first may see the second, else minus infinity."""
        nodes = np.arange(len(self.ids))
        visible = (nodes <= nodes[:, None]) & (nodes[:, None] < np.asarray(self.ends))
        mask = np.zeros((len(nodes), len(self.prefix) + len(nodes)), np.float32)
        mask[:, len(self.prefix) :][~visible] = -np.inf
        return mask


class PrefixTries:
    """Runs a causal model, and keeps the keys and values of the starts that rows share."""

    def __init__(self, network: Network, cache_bytes: int) -> None:
        self.network = network
        self.cache_bytes = cache_bytes
        self.cached_bytes = 0
        # prefix -> [layers, keys and values, tokens, heads, head_dim], least recently used first
        self._cache: OrderedDict[Tokens, Tensor] = OrderedDict()

    def states(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        """The last block's outputs, and for each read of each row in turn, its index among them."""
        outputs, total = [], 0
        places: dict[int, list[int]] = {}
        # A batch holds its prefixes in memory too, so a share of their tokens counts.
        for batch in by_tokens(_tries(rows), lambda trie: len(trie.ids) + len(trie.prefix) // 8, batch_tokens):
            outputs.append(self._run(batch, [self.past(trie.prefix) for trie in batch]))
            for trie in batch:
                places |= {row: [total + place for place in reads] for row, reads in trie.row_reads.items()}
                total += len(trie.reads)
        return torch.cat(outputs), [place for row in range(len(rows)) for place in places[row]]

    def release(self) -> None:
        self._cache.clear()
        self.cached_bytes = 0

    def past(self, prefix: Tokens) -> Tensor | None:
        """The keys and values of a start that rows share."""
        if not prefix:
            return None
        if prefix in self._cache:
            self._cache.move_to_end(prefix)
            return self._cache[prefix]
        # A prefix runs alone, so its last bits do not depend on what else the cache lacked.
        chain = Trie(())
        chain.add(0, Row(prefix, (len(prefix) - 1,)))
        kept: list[Tensor] = []
        self._run([chain], [None], kept)
        past = self._cache[prefix] = torch.stack(kept)
        self.cached_bytes += past.nbytes
        while self.cached_bytes > self.cache_bytes:
            self.cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return past

    def _run(self, tries: list[Trie], pasts: list[Tensor | None], kept: list[Tensor] | None = None) -> Tensor:
        device = self.network.blocks[0].query.weight.device
        ids: list[int] = []
        reads: list[int] = []
        for trie in tries:
            reads += (len(ids) + node for node in trie.reads)
            ids += trie.ids
        masks = [trie.mask() for trie in tries]
        read_masks = [torch.as_tensor(m[list(t.reads)], device=device) for t, m in zip(tries, masks, strict=True)]
        token_masks = [torch.as_tensor(mask, device=device) for mask in masks]
        counts = [len(trie.ids) for trie in tries]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            if kept is not None:
                kept.append(torch.stack([keys, values]))
            layer_masks = read_masks if layer == len(self.network.blocks) - 1 else token_masks
            split_queries = queries.split([len(mask) for mask in layer_masks])
            outputs = []
            for query, key, value, past, mask in zip(
                split_queries, keys.split(counts), values.split(counts), pasts, layer_masks, strict=True
            ):
                if past is not None:
                    key, value = torch.cat([past[layer, 0], key]), torch.cat([past[layer, 1], value])
                q, k, v = (part.transpose(0, 1)[None] for part in (query, key, value))
                scale, grouped = self.network.blocks[layer].scale, query.shape[1] != key.shape[1]
                output = scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=grouped)
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        return run(self.network, ids, [position for trie in tries for position in trie.positions], reads, attend)


def _tries(rows: Sequence[Row]) -> Iterator[Trie]:
    trie = None
    for index in sorted(range(len(rows)), key=lambda i: (rows[i].ids[: rows[i].shared], rows[i].ids)):
        row = rows[index]
        prefix = row.ids[: row.shared]
        if trie is not None and (
            trie.prefix != prefix or (len(trie.ids) >= TRIE_TOKENS and trie.overlap(row) < TRIE_TOKENS // 12)
        ):
            yield trie
            trie = None
        trie = trie or Trie(prefix)
        trie.add(index, row)
    if trie is not None:
        yield trie
