"""Next-token logits for rows that branch and end: on the fast path, or through a model's own forward."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from promptopt import onednn
from promptopt.models.encoding import Row
from promptopt.models.fast.forward import run
from promptopt.models.fast.prefixes import PrefixTries


class Stepper(Protocol):
    """Gives the next token's logits for a batch of rows that grow by a token at a time."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first new token."""

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """New row i is old row `parents[i]` and `tokens[i]`. Parents ascend, and may repeat or be left out."""


@dataclass
class _Family:
    """The rows that grew from one input. They keep one copy of each token's keys and values."""

    past: list[Tensor]  # for each layer, [keys and values, tokens, heads, head_dim]
    sees: np.ndarray  # [new tokens, past and new tokens]
    position: int


class SharedStepper:
    """The fast path's stepper, in which the samples of an input share its keys and values."""

    def __init__(self, engine: PrefixTries, output_embedding: Any) -> None:
        self.engine = engine
        self.weight, self.bias = output_embedding.weight, output_embedding.bias
        self._families: list[_Family] = []

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._families = []
        for row in rows:
            past = self.engine.past(row.ids[: row.shared])
            sees = np.tri(len(row.ids), dtype=bool)[row.shared :]
            self._families.append(_Family([] if past is None else list(past), sees, len(row.ids)))
        ids = [token for row in rows for token in row.ids[row.shared :]]
        positions = [position for row in rows for position in range(row.shared, len(row.ids))]
        ends = accumulate(len(row.ids) - row.shared for row in rows)
        return self._run(ids, positions, [end - 1 for end in ends], last_only=True)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        places = [(index, row) for index, family in enumerate(self._families) for row in range(len(family.sees))]
        children = defaultdict(list)
        for index, row in map(places.__getitem__, parents):
            children[index].append(row)
        self._families = [self._grown(self._families[index], rows) for index, rows in children.items()]
        positions = [family.position - 1 for family in self._families for _ in family.sees]
        return self._run(tokens, positions, range(len(tokens)), last_only=False)

    def _grown(self, family: _Family, parents: list[int]) -> _Family:
        sees, past = family.sees[parents], family.past
        if (alive := sees.any(0)).mean() < 0.6:  # most of the kept tokens are those of rows that have ended
            kept = torch.as_tensor(np.flatnonzero(alive), device=self.weight.device)
            sees, past = sees[:, alive], [layer.index_select(1, kept) for layer in past]
        return _Family(past, np.hstack([sees, np.eye(len(parents), dtype=bool)]), family.position + 1)

    def _run(self, ids: Sequence[int], positions: Sequence[int], reads: Sequence[int], last_only: bool) -> Tensor:
        network, families = self.engine.network, self._families
        counts = [len(family.sees) for family in families]
        masks = [torch.as_tensor(family.sees, device=self.weight.device) for family in families]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            seen = [mask[-1:] for mask in masks] if last_only and layer == len(network.blocks) - 1 else masks
            groups = (queries.split([len(mask) for mask in seen]), torch.stack([keys, values]).split(counts, 1))
            outputs, scale, grouped = [], network.blocks[layer].scale, queries.shape[1] != keys.shape[1]
            for family, mask, query, new in zip(families, seen, *groups, strict=True):
                if layer < len(family.past):
                    family.past[layer] = torch.cat([family.past[layer], new], 1)
                else:
                    family.past.append(new)
                q, k, v = (part.transpose(0, 1)[None] for part in (query, *family.past[layer]))
                output = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
                outputs.append(output[0].transpose(0, 1))
            return torch.cat(outputs)

        states = run(network, ids, positions, reads, attend)
        for family in families if last_only else ():
            family.sees = family.sees[-1:]
        return onednn.linear(network.head(states), self.weight, self.bias)


class PlainStepper:
    """A stepper that uses the model's own forward pass and cache. Each row has its own copy of the cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._seq2seq = model.config.is_encoder_decoder

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._cache = None
        if self._seq2seq:
            self._encoded, self._mask = encode_sources(self.model, rows)
            return self._run(torch.tensor([row.ids[row.shared :] for row in rows], device=self.model.device))
        ids, self._mask = padded([row.ids for row in rows], self.model.device, "left")
        return self._run(ids)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        assert self._cache is not None
        kept = torch.tensor(parents, device=self.model.device)
        self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]
        if self._seq2seq:
            self._encoded = self._encoded[kept]
        else:
            self._mask = functional.pad(self._mask, (0, 1), value=1)
        return self._run(torch.tensor(tokens, device=self.model.device)[:, None])

    def _run(self, ids: Tensor) -> Tensor:
        if self._seq2seq:
            given = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        else:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            given = {"input_ids": ids, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(**given, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return output.logits[:, -1]


def padded(rows: Sequence[Sequence[int]], device: torch.device, side: str = "right") -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask."""
    ids = [torch.tensor(row) for row in rows]
    parts = (ids, [torch.ones_like(each) for each in ids])
    first, second = (pad_sequence(part, True, 0, side).to(device) for part in parts)
    return first, second


def encode_sources(model: Any, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """A seq2seq model's encoder states and their mask, for each row. Each distinct input runs once."""
    sources = {ids: index for index, ids in enumerate(dict.fromkeys(row.ids[: row.shared] for row in rows))}
    ids, mask = padded(list(sources), model.device)
    states = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
    spread = [sources[row.ids[: row.shared]] for row in rows]
    return states[spread], mask[spread]
