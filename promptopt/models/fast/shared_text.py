"""Cheap, inexact scores in a masked model: the prompts that meet one text share that text's keys and values.

One prompt of each group, the reference, is computed in full. Of the others, only the tokens from the prompt to the
blank are computed. They attend to each other, and to the reference's tokens everywhere else.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from promptopt.models.encoding import Row
from promptopt.models.fast.architectures import Network
from promptopt.models.fast.forward import by_tokens, run

# Attention within a group is quadratic in its size, so larger groups are divided.
LARGEST_GROUP = 64


@dataclass(frozen=True)
class Group:
    """The tokens that are computed for some rows of one text and one length."""

    members: Sequence[int]
    ids: np.ndarray
    positions: np.ndarray
    # [members, reads]: indices into the tokens.
    reads: np.ndarray
    # [tokens, tokens]: whether the first attends to the second.
    sees: Tensor


class SharedText:
    """An engine like `PackedRows`. A row's states depend a little on the other rows of its group."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def states(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        """The last block's outputs, and for each read of each row in turn, its index among them."""
        alike = defaultdict(list)
        for index, row in enumerate(rows):
            alike[row.group, len(row.ids), row.reads].append(index)
        parts = (np.array_split(each, math.ceil(len(each) / LARGEST_GROUP)) for each in alike.values())
        groups = [_group(rows, members.tolist()) for each in parts for members in each]
        batches = by_tokens(groups, lambda group: len(group.ids), batch_tokens)
        owners = [member for group in groups for member in group.members for _ in rows[member].reads]
        return torch.cat([self._run(batch) for batch in batches]), np.argsort(owners, kind="stable").tolist()

    def release(self) -> None:
        """Nothing is kept between calls."""

    def _run(self, groups: list[Group]) -> Tensor:
        sizes = [len(group.ids) for group in groups]
        starts = np.cumsum([0, *sizes])

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            block, outputs = self.network.blocks[layer], []
            is_last = block is self.network.blocks[-1]
            asking = queries.split([group.reads.size for group in groups] if is_last else sizes)
            for group, *tensors in zip(groups, asking, keys.split(sizes), values.split(sizes), strict=True):
                sees = group.sees
                if block.window:
                    sees = sees & torch.from_numpy(abs(group.positions[:, None] - group.positions) <= block.window)
                mask = (sees[group.reads.ravel()] if is_last else sees).to(queries.device)
                q, k, v = (each.transpose(0, 1)[None] for each in tensors)
                attended = scaled_dot_product_attention(q, k, v, mask, scale=block.scale)
                outputs.append(attended[0].transpose(0, 1))
            return torch.cat(outputs)

        ids = np.concatenate([group.ids for group in groups])
        positions = np.concatenate([group.positions for group in groups])
        reads = np.concatenate([start + group.reads.ravel() for start, group in zip(starts, groups, strict=False)])
        return run(self.network, ids.tolist(), positions.tolist(), reads.tolist(), attend)


def _group(rows: Sequence[Row], members: Sequence[int]) -> Group:
    ids, reads = np.array([rows[member].ids for member in members]), np.array(rows[members[0]].reads)
    is_own = (ids != ids[0]).any(0)
    # The reference is the row that has the most tokens in common with the others.
    reference = ids[(ids[:, None, is_own] == ids[:, is_own]).sum((1, 2)).argmax()]
    is_own[reads] = True
    own, count = np.flatnonzero(is_own), len(members)
    # The whole reference comes first, and then each row's own tokens.
    owners = np.concatenate([np.full(len(reference), -1), np.arange(count).repeat(len(own))])
    is_shared = np.concatenate([~is_own, np.zeros(count * len(own), bool)])
    return Group(
        members,
        np.concatenate([reference, ids[:, own].ravel()]),
        np.concatenate([np.arange(len(reference)), np.tile(own, count)]),
        len(reference) + len(own) * np.arange(count)[:, None] + np.searchsorted(own, reads),
        torch.from_numpy((owners[:, None] == owners) | is_shared),
    )
