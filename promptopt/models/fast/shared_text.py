"""Cheap, inexact scores in a masked model: the prompts that meet one text share that text's keys and values.

One prompt of each group, the reference, is computed in full. Of the others, only the tokens from the prompt to the
blank are computed. They attend to each other, and to the reference's tokens everywhere else.

With label words of several lengths, a prompt has a row for each number of masks. Those share what precedes the blank.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from promptopt.models.encoding import Row
from promptopt.models.fast.architectures import Network
from promptopt.models.fast.forward import by_tokens, run

# Attention within a group is quadratic in its size, so larger groups are divided.
LARGEST_GROUP = 96


@dataclass(frozen=True)
class TextGroup:
    """The tokens that are computed for some rows of one text."""

    members: Sequence[int]
    ids: np.ndarray
    positions: np.ndarray
    # For each read of each member in turn, its index among the tokens.
    reads: np.ndarray
    # [tokens, tokens]: whether the first attends to the second.
    sees: Tensor


class SharedText:
    """An engine like `PackedRows`. A row's states depend a little on the other rows of its group."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def states(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        """The last block's outputs, and for each read of each row in turn, its index among them."""
        groups = [_group(rows, lengths) for lengths in _alike(rows)]
        batches = by_tokens(groups, lambda group: len(group.ids), batch_tokens)
        owners = [member for group in groups for member in group.members for _ in rows[member].reads]
        return torch.cat([self._run(batch) for batch in batches]), np.argsort(owners, kind="stable").tolist()

    def release(self) -> None:
        """Nothing is kept between calls."""

    def _run(self, groups: list[TextGroup]) -> Tensor:
        sizes = [len(group.ids) for group in groups]
        starts = np.cumsum([0, *sizes])

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            block, outputs = self.network.blocks[layer], []
            is_last = block is self.network.blocks[-1]
            asking = queries.split([len(group.reads) for group in groups] if is_last else sizes)
            for group, *tensors in zip(groups, asking, keys.split(sizes), values.split(sizes), strict=True):
                sees = group.sees
                if block.window:
                    sees = sees & torch.from_numpy(abs(group.positions[:, None] - group.positions) <= block.window)
                mask = (sees[group.reads] if is_last else sees).to(queries.device)
                q, k, v = (each.transpose(0, 1)[None] for each in tensors)
                attended = scaled_dot_product_attention(q, k, v, mask, scale=block.scale)
                outputs.append(attended[0].transpose(0, 1))
            return torch.cat(outputs)

        ids = np.concatenate([group.ids for group in groups])
        positions = np.concatenate([group.positions for group in groups])
        reads = np.concatenate([start + group.reads for start, group in zip(starts, groups, strict=False)])
        return run(self.network, ids.tolist(), positions.tolist(), reads.tolist(), attend)


def _alike(rows: Sequence[Row]) -> Iterator[list[list[int]]]:
    """For each group, its members by their number of masks."""
    alike: dict[Hashable, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, row in enumerate(rows):
        alike[row.group, row.reads[0], len(row.ids) - len(row.reads)][len(row.reads)].append(index)
    for lengths in alike.values():
        parts = math.ceil(sum(map(len, lengths.values())) / LARGEST_GROUP)
        for part in zip(*(np.array_split(members, parts) for members in lengths.values()), strict=True):
            yield [members.tolist() for members in part if len(members)]


def _group(rows: Sequence[Row], lengths: list[list[int]]) -> TextGroup:
    """Each token is computed once, and attends to the tokens of the first row that has it."""
    numbers: dict[Hashable, int] = {}
    ids: list[int] = []
    positions, sights, reads = [], [], []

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
    return TextGroup(list(chain(*lengths)), np.array(ids), np.array(positions), np.array(reads), torch.from_numpy(sees))


def _reference(rows: Sequence[Row]) -> tuple[Row, list[int]]:
    """The row that has the most tokens in common with the others, and the positions that each row computes itself."""
    ids = np.array([row.ids for row in rows])
    differs = (ids != ids[0]).any(0)
    reference = rows[(ids[:, None, differs] == ids[:, differs]).sum((1, 2)).argmax()]
    return reference, sorted({*np.flatnonzero(differs).tolist(), *reference.reads})
