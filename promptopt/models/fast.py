"""The fast backends. Each lays rows out for promptopt's own forward pass, so that shared tokens are computed once."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, chain, groupby
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from promptopt import onednn
from promptopt.deadline import check_time
from promptopt.models.encoding import Row, Tokens
from promptopt.models.network import Network, run

Item = TypeVar("Item")
# Whole-vocabulary logits are large, so they are made for this many positions at a time.
LOGIT_ROWS = 256
LIKELY_WORDS = 4000
# Attention within a trie is quadratic, so unrelated rows go to a new one past this many tokens.
TRIE_TOKENS = 96
# Attention within a group is quadratic in its size, so larger groups are divided.
LARGEST_GROUP = 96


def by_tokens(items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive batches of at most `limit` tokens, or of one item where it alone is larger."""
    batch: list[Item] = []
    total = 0
    for item in items:
        if batch and total + size(item) > limit:
            check_time()
            yield batch
            batch = []
            total = 0
        batch.append(item)
        total += size(item)
    if batch:
        check_time()
        yield batch


def output_logits(layer: Any, features: Tensor, tokens: Tensor | slice, normalize: bool = False) -> Tensor:
    """The output layer always runs in fp32: GPT-2's logits lie near -100, where bf16 cannot tell label words apart."""
    with torch.autocast(features.device.type, enabled=False):
        if not normalize:
            return functional.linear(features, layer.weight[tokens], None if layer.bias is None else layer.bias[tokens])
        chunks = (onednn.linear(chunk, layer.weight, layer.bias) for chunk in features.split(LOGIT_ROWS))
        return torch.cat([logits.log_softmax(-1)[:, tokens] for logits in chunks])


@dataclass
class TokenGroup:
    """Tokens that attend only to each other and to a past. A stack holds `copies` rows of one length, end to end."""

    ids: Sequence[int]
    positions: Sequence[int]
    # The indices of the tokens whose outputs are wanted.
    reads: Sequence[int]
    # [tokens, past and own tokens]: whether the first attends to the second. In a stack, each sees its whole row.
    sees: np.ndarray | None = None
    # For each layer, [keys and values, tokens, heads, head_dim].
    past: list[Tensor] = field(default_factory=list)
    copies: int = 1
    # The same for the tokens before the past. Many groups share it, so it is joined to one layer of a past at a time.
    start: Sequence[Tensor] = ()

    def mask(self, window: int | None, only_reads: bool, device: torch.device) -> Tensor | None:
        """Return [copies, 1, queries, tokens], which is added to the attention's logits."""
        sees = self.sees
        if window and (sees is not None or max(self.positions) > window):
            positions = np.reshape(self.positions, (self.copies, -1))
            near = (abs(positions[:, :, None] - positions[:, None]) <= window).reshape(len(self.ids), -1)
            sees = near if sees is None else sees & near
        if sees is None:
            return None
        added = np.where(sees[list(self.reads)] if only_reads else sees, np.float32(0), np.float32(-np.inf))
        return torch.as_tensor(added, device=device).unflatten(0, (self.copies, 1, -1))


def run_groups(network: Network, groups: Sequence[TokenGroup], remember: bool = False) -> Tensor:
    """Return the last block's outputs at each group's reads. With `remember`, a group's tokens join its past."""
    sizes = [len(group.ids) for group in groups]
    masks = cache(lambda *arguments: [group.mask(*arguments) for group in groups])

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        block = network.blocks[layer]
        is_last = block is network.blocks[-1]
        asking = queries.split([len(group.reads) for group in groups] if is_last else sizes)
        parts = zip(asking, keys.split(sizes), values.split(sizes), strict=True)
        grouped = queries.shape[1] != keys.shape[1]
        outputs = []
        for group, mask, (q, k, v) in zip(groups, masks(block.window, is_last, keys.device), parts, strict=True):
            if group.start or group.past or remember:
                this = slice(layer, layer + 1)
                own = [*group.past[this], torch.stack([k, v])]
                k, v = torch.cat([*group.start[this], *own], 1)
                if remember:
                    group.past[this] = [torch.cat(own, 1)]
            q, k, v = (part.view(group.copies, -1, *part.shape[1:]).transpose(1, 2) for part in (q, k, v))
            output = functional.scaled_dot_product_attention(q, k, v, mask, scale=block.scale, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)

    ids = [token for group in groups for token in group.ids]
    positions = [position for group in groups for position in group.positions]
    reads = [
        start + read for start, group in zip(accumulate([0, *sizes]), groups, strict=False) for read in group.reads
    ]
    return run(network, ids, positions, reads, attend, fold=groups[0].sees is None)


class FastBackend:
    """It gives what `PlainBackend` gives. This one is for masked models: it lays rows end to end, without padding."""

    batched = True

    def __init__(self, model: Any, network: Network) -> None:
        self.model = model
        self.network = network
        self.longest = network.longest

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        features, places = self._features(rows, batch_tokens)
        return output_logits(self.model.get_output_embeddings(), features, tokens, normalize)[places]

    def states(self, rows: Sequence[Row], batch_tokens: int) -> Tensor:
        features, places = self._features(rows, batch_tokens)
        return features[places]

    def release(self) -> None:
        """Drop whatever is kept between calls."""

    def _features(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        states, places = self._run(rows, batch_tokens)
        with torch.autocast(states.device.type, enabled=False):
            return self.network.head(states.float()), places

    def _run(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        """Return the last block's outputs, and for each read of each row in turn, its index among them."""
        order = sorted(range(len(rows)), key=lambda i: _shape(rows[i]))
        batches = by_tokens((rows[i] for i in order), lambda row: len(row.ids), batch_tokens)
        stacks = ([_stack(list(alike)) for _, alike in groupby(batch, _shape)] for batch in batches)
        return torch.cat([run_groups(self.network, each) for each in stacks]), _places(rows, order)


def _shape(row: Row) -> tuple[int, int]:
    return len(row.ids), len(row.reads)


def _stack(rows: list[Row]) -> TokenGroup:
    length = len(rows[0].ids)
    ids = [token for row in rows for token in row.ids]
    reads = [index * length + read for index, row in enumerate(rows) for read in row.reads]
    return TokenGroup(ids, list(range(length)) * len(rows), reads, copies=len(rows))


def _places(rows: Sequence[Row], order: Iterable[int]) -> list[int]:
    """Return where the reads of each row lie among the outputs, if the rows ran in this order."""
    return np.argsort([index for index in order for _ in rows[index].reads], kind="stable").tolist()


class SharedText(FastBackend):
    """Cheap, inexact scores in a masked model: the prompts that meet one text share that text's keys and values.

    One prompt of each group, the reference, is computed in full. Of the others, only the tokens from the prompt to the
    blank are computed. They attend to each other, and to the reference's tokens everywhere else. With label words of
    several lengths, a prompt has a row for each number of masks. Those share what precedes the blank.
    """

    def read(self, rows: Sequence[Row], tokens: Tensor | slice, normalize: bool, batch_tokens: int) -> Tensor:
        """Log-probabilities are over only the words that are likeliest in the whole batch."""
        layer = self.model.get_output_embeddings()
        features, places = self._features(rows, batch_tokens)
        logits = output_logits(layer, features, tokens)
        if normalize:
            typical = output_logits(layer, features.mean(0), slice(None))
            typical[tokens] = torch.inf
            likely = typical.topk(min(LIKELY_WORDS, len(typical))).indices
            logits = logits - output_logits(layer, features, likely).logsumexp(1, keepdim=True)
        return logits[places]

    def _run(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        alike = list(_alike(rows))
        batches = by_tokens((_group(rows, lengths) for lengths in alike), lambda group: len(group.ids), batch_tokens)
        return torch.cat([run_groups(self.network, batch) for batch in batches]), _places(rows, chain(*chain(*alike)))


def _alike(rows: Sequence[Row]) -> Iterator[list[list[int]]]:
    """Yield each group's members by their number of masks."""
    alike: dict[Hashable, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, row in enumerate(rows):
        alike[row.group, row.reads[0], len(row.ids) - len(row.reads)][len(row.reads)].append(index)
    for lengths in alike.values():
        parts = math.ceil(sum(map(len, lengths.values())) / LARGEST_GROUP)
        for part in zip(*(np.array_split(members, parts) for members in lengths.values()), strict=True):
            yield [members.tolist() for members in part if len(members)]


def _group(rows: Sequence[Row], lengths: list[list[int]]) -> TokenGroup:
    """Each token is computed once, and attends to the tokens of the first row that has it."""
    numbers: dict[Hashable, int] = {}
    ids: list[int] = []
    positions = []
    sights = []
    reads = []

    def number(row: Row, position: int, is_own: bool, sight: list[int]) -> int:
        is_early = position < row.reads[0]
        owner = (row.ids[: row.reads[0]] if is_early else row.ids) if is_own else None if is_early else len(row.ids)
        if (key := (position, row.ids[position], owner)) not in numbers:
            numbers[key] = len(ids)
            ids.append(row.ids[position])
            positions.append(position)
            sights.append(sight)
        return numbers[key]

    for members in lengths:
        reference, own = _reference([rows[member] for member in members])
        shared: list[int] = []
        shared += [number(reference, position, position in own, shared) for position in range(len(reference.ids))]
        for row in (rows[member] for member in members):
            tokens = shared.copy()
            for position in own:
                tokens[position] = number(row, position, True, tokens)
            reads += [tokens[position] for position in row.reads]
    sees = np.zeros((len(ids), len(ids)), bool)
    for token, sight in enumerate(sights):
        sees[token, sight] = True
    return TokenGroup(ids, positions, reads, sees)


def _reference(rows: Sequence[Row]) -> tuple[Row, list[int]]:
    """Return the row that is most like the others, and the positions that each row computes itself."""
    ids = np.array([row.ids for row in rows])
    differs = (ids != ids[0]).any(0)
    reference = rows[(ids[:, None, differs] == ids[:, differs]).sum((1, 2)).argmax()]
    return reference, sorted({*np.flatnonzero(differs).tolist(), *reference.reads})


@dataclass
class Trie:
    """The tokens after `start` and `kept`, in depth-first order: token j is an ancestor of those in [j, ends[j])."""

    start: Tokens
    kept: Tokens
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    reads: dict[int, int] = field(default_factory=dict)  # token -> its place among the reads
    row_reads: dict[int, list[int]] = field(default_factory=dict)  # row -> the places of its reads
    _path: list[int] = field(default_factory=list)

    @property
    def depth(self) -> int:
        return len(self.start) + len(self.kept)

    def overlap(self, row: Row) -> int:
        """Return how many of the trie's tokens the row shares with the row that was added last."""
        pairs = enumerate(zip(self._path, row.ids[self.depth :], strict=False))
        longest = min(len(self._path), len(row.ids) - self.depth)
        return next((depth for depth, (node, token) in pairs if self.ids[node] != token), longest)

    def add(self, index: int, row: Row) -> None:
        del self._path[self.overlap(row) :]
        for position in range(self.depth + len(self._path), len(row.ids)):
            self._path.append(len(self.ids))
            self.ids.append(row.ids[position])
            self.positions.append(position)
            self.ends.append(0)
        for node in self._path:
            self.ends[node] = len(self.ids)
        nodes = [self._path[read - self.depth] for read in row.reads]
        self.row_reads[index] = [self.reads.setdefault(node, len(self.reads)) for node in nodes]

    def group(self, start: Sequence[Tensor], past: list[Tensor]) -> TokenGroup:
        """Each token sees its own ancestors, and all that precedes the trie, whose keys and values are given."""
        nodes = np.arange(len(self.ids))
        sees = np.ones((len(nodes), self.depth + len(nodes)), bool)
        sees[:, self.depth :] = (nodes <= nodes[:, None]) & (nodes[:, None] < np.asarray(self.ends))
        return TokenGroup(self.ids, self.positions, list(self.reads), sees, past, start=start)


class PrefixTries(FastBackend):
    """The fast path for causal models. A shared start runs once and is kept, and what follows it runs as a trie.

    In a chat, the tokens of each row's text are kept too, so that another opening of the reply costs only its own.
    """

    def __init__(self, model: Any, network: Network, cache_bytes: int) -> None:
        super().__init__(model, network)
        self.cache_bytes = cache_bytes
        self.release()

    def release(self) -> None:
        # By the tokens before it and its own, a stretch has [layers, keys and values, tokens, heads, head_dim].
        # The least recently used comes first.
        self._cache: OrderedDict[tuple[Tokens, Tokens], Tensor] = OrderedDict()
        self.cached_bytes = 0

    def past(self, start: Tokens) -> list[Tensor]:
        """A start runs alone, so its last bits do not depend on what else the cache lacked."""
        return self._pasts([((), start)])[0]

    def _pasts(self, stretches: Sequence[tuple[Tokens, Tokens]]) -> list[list[Tensor]]:
        """Return each layer's keys and values for some tokens, each after a start. The new ones run together."""
        found = {each: self._cache[each] for each in stretches if each in self._cache}
        groups = {}
        for start, ids in dict.fromkeys(each for each in stretches if each[1] and each not in found):
            positions = range(len(start), len(start) + len(ids))
            sees = np.tri(len(ids), positions.stop, len(start), dtype=bool)
            groups[start, ids] = TokenGroup(ids, positions, [len(ids) - 1], sees, start=self.past(start))
        if groups:
            run_groups(self.network, list(groups.values()), remember=True)
        found |= {each: torch.stack(groups.pop(each).past) for each in list(groups)}
        for each, past in found.items():
            self.cached_bytes += 0 if each in self._cache else past.nbytes
            self._cache[each] = past
            self._cache.move_to_end(each)
        while self.cached_bytes > self.cache_bytes:
            self.cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return [list(found.get(each, ())) for each in stretches]

    def _run(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        outputs = []
        total = 0
        places: dict[int, list[int]] = {}

        def size(trie: Trie) -> int:
            """A batch holds its starts in memory too, so a part of their tokens counts."""
            return len(trie.ids) + (len(trie.kept) or len(trie.start) // 8)

        for batch in by_tokens(_tries(rows), size, batch_tokens):
            starts = {start: self.past(start) for start in dict.fromkeys(trie.start for trie in batch)}
            pasts = self._pasts([(trie.start, trie.kept) for trie in batch])
            groups = [trie.group(starts[trie.start], past) for trie, past in zip(batch, pasts, strict=True)]
            outputs.append(run_groups(self.network, groups))
            for trie in batch:
                places |= {row: [total + place for place in reads] for row, reads in trie.row_reads.items()}
                total += len(trie.reads)
        return torch.cat(outputs), [place for row in range(len(rows)) for place in places[row]]


def _tries(rows: Sequence[Row]) -> Iterator[Trie]:
    stems = [(row.ids[: row.shared], row.ids[row.shared : row.kept]) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: (stems[index], rows[index].ids))
    for stem, indices in groupby(order, stems.__getitem__):
        trie = Trie(*stem)
        for index in indices:
            if len(trie.ids) >= TRIE_TOKENS and trie.overlap(rows[index]) < TRIE_TOKENS // 12:
                yield trie
                trie = Trie(*stem)
            trie.add(index, rows[index])
        yield trie
