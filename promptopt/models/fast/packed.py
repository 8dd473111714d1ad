"""The fast path for masked models: rows laid end to end, each attending to itself."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from promptopt.models.encoding import Row
from promptopt.models.fast.architectures import Network
from promptopt.models.fast.forward import by_tokens, run


class PackedRows:
    """Runs a masked model on many rows at once, without padding."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def states(self, rows: Sequence[Row], batch_tokens: int) -> tuple[Tensor, list[int]]:
        """The last block's outputs, and for each read of each row in turn, its index among them."""
        order = sorted(range(len(rows)), key=lambda i: _shape(rows[i]))
        batches = by_tokens((rows[i] for i in order), lambda row: len(row.ids), batch_tokens)
        states = torch.cat([self._run(batch) for batch in batches])
        starts, total = {}, 0
        for i in order:
            starts[i] = total
            total += len(rows[i].reads)
        return states, [starts[i] + read for i, row in enumerate(rows) for read in range(len(row.reads))]

    def release(self) -> None:
        """Nothing is kept between calls."""

    def _run(self, rows: list[Row]) -> Tensor:
        ids: list[int] = []
        positions: list[int] = []
        reads: list[int] = []
        for row in rows:
            reads += (len(ids) + read for read in row.reads)
            ids += row.ids
            positions += range(len(row.ids))
        # Rows of one shape form a rectangle, which needs no attention mask.
        shaped = [list(group) for _, group in groupby(rows, _shape)]
        rectangles = [(len(members), *_shape(members[0])) for members in shaped]
        token_counts = [count * length for count, length, _ in rectangles]
        read_counts = [count * width for count, _, width in rectangles]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            is_last, window = layer == len(self.network.blocks) - 1, self.network.blocks[layer].window
            query_counts = read_counts if is_last else token_counts
            groups = zip(queries.split(query_counts), keys.split(token_counts), values.split(token_counts), strict=True)
            outputs, scale, grouped = [], self.network.blocks[layer].scale, queries.shape[1] != keys.shape[1]
            for (count, length, _), members, group in zip(rectangles, shaped, groups, strict=True):
                q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in group)
                mask = _near(members, is_last, window).to(q.device) if window and length > window + 1 else None
                outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped))
            return torch.cat([output.transpose(1, 2).flatten(0, 1) for output in outputs])

        return run(self.network, ids, positions, reads, attend, fold=True)


def _shape(row: Row) -> tuple[int, int]:
    return len(row.ids), len(row.reads)


def _near(rows: list[Row], only_reads: bool, window: int) -> Tensor:
    """[rows or 1, 1, queries, tokens]: whether a token lies in a query's sliding window."""
    tokens = torch.arange(len(rows[0].ids))
    queries = torch.tensor([row.reads for row in rows]) if only_reads else tokens[None]
    return (queries[:, None, :, None] - tokens).abs() <= window
