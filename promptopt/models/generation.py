"""Writing text: where an output ends, for any model, and top-k sampling of many continuations from a local one."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import BaseModelOutput

from promptopt import onednn
from promptopt.deadline import check_time
from promptopt.errors import RunError
from promptopt.models import backends
from promptopt.models.backends import Backend
from promptopt.models.encoding import Row, Tokens
from promptopt.models.fast import PrefixTries, TokenGroup, by_tokens, run_groups
from promptopt.models.model import Decoding

log = logging.getLogger(__name__)

MAX_NEW_TOKENS = 1024
_TITLES = "mr|mrs|ms|dr|prof|st|jr|sr|mt|vs|etc|inc|ltd|approx|e\\.g|i\\.e|a\\.m|p\\.m|u\\.s|u\\.k"
# A full stop ends no sentence in a number, in an ellipsis, or after a title or an initial.
_MARK = re.compile(rf"(?P<false>\b(?i:{_TITLES})\.|\b[A-HJ-Z]\.|\.{{2,}})|[.!?]+['\")\u2019\u201d]*(?=\s)|\S(?=\s*\n)")
_INNER_QUOTE = re.compile(r'(?<!\S)"(?:[^"\s][^"]*"?|$)')


def token_limit(decoding: Decoding, text_tokens: int) -> int:
    return min(decoding.max_new_tokens or max(int(1.5 * text_tokens), text_tokens + 10), MAX_NEW_TOKENS)


def cut(raw: str, decoding: Decoding, source: str) -> tuple[str, bool]:
    """Return the part of an output to keep, and whether more tokens could no longer change it.

    With `first_sentence`, it is a rewrite of `source`: it keeps as many sentences, and loses any quotes around them.
    """
    text = raw.lstrip()
    stop = decoding.stop
    searched = text = text.replace("\u201d", '"') if stop == '"' else text
    if decoding.first_sentence and stop in source:
        # The source holds the stop, so the rewrite may too. A quote ends it only if it closes no inner quote.
        searched = _INNER_QUOTE.sub(lambda inner: " " * len(inner[0]), text) if stop == '"' else ""
    end = searched.find(stop) if stop else -1
    text = text[:end] if end >= 0 else text
    done = end >= 0
    if decoding.first_sentence:
        if len(ends := _sentence_ends(text)) >= (sentences := _sentence_count(source)):
            text = text[: ends[sentences - 1]]
            done = True
        if text.startswith('"') and '"' not in text.rstrip()[1:-1]:
            text = text.rstrip().strip('"')
    return text.strip(), done


@lru_cache(maxsize=64)  # it is asked again for every new token
def _sentence_count(text: str) -> int:
    return len(_sentence_ends(text.strip())) + 1


def _sentence_ends(text: str) -> list[int]:
    return [mark.end() for mark in _MARK.finditer(text) if not mark["false"]]


class Stepper:
    """It gives the next token's logits for rows that grow by a token at a time.

    This one reads each whole row again for every token. That is slow, but needs no cache of the model's.
    """

    def __init__(self, backend: Any, batch_tokens: int = backends.PROBE_BATCH_TOKENS) -> None:
        self.backend = backend
        self.model = backend.model
        self.batch_tokens = batch_tokens

    def start(self, rows: Sequence[Row]) -> Tensor:
        """Return [rows, vocabulary]: the logits of each row's first new token."""
        self._rows = rows
        return backends.all_logits(self.backend, rows, self.batch_tokens)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """New row i is old row `parents[i]` and `tokens[i]`. Parents ascend, and may repeat or be left out."""
        grown = zip((self._rows[parent] for parent in parents), tokens, strict=True)
        return self.start([Row((*row.ids, token), (len(row.ids),), row.shared) for row, token in grown])


class SharedStepper(Stepper):
    """The fast path's stepper. A few inputs with one start are a group, with one copy of each token's past."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._groups = []
        for start, alike in groupby(rows, lambda row: row.ids[: row.shared]):
            # Attention reads the start once for each group, so a long one is worth sharing between more rows.
            for some in by_tokens(alike, lambda row: len(row.ids) - row.shared, len(start)):
                own = [row.ids[len(start) :] for row in some]
                sees = block_diag(*(np.tri(len(ids), dtype=bool) for ids in own))
                group = TokenGroup(
                    ids=list(chain(*own)),
                    positions=[position for row in some for position in range(len(start), len(row.ids))],
                    reads=[end - 1 for end in accumulate(map(len, own))],
                    sees=np.hstack([np.ones((len(sees), len(start)), bool), sees]),
                    past=self.backend.past(start),
                )
                self._groups.append(group)
        return self._run()

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        places = [(index, read) for index, group in enumerate(self._groups) for read in group.reads]
        children = defaultdict(list)
        for parent, token in zip(parents, tokens, strict=True):
            index, read = places[parent]
            children[index].append((read, token))
        self._groups = [self._grown(self._groups[index], *zip(*own, strict=True)) for index, own in children.items()]
        return self._run()

    def _grown(self, group: Any, parents: Sequence[int], tokens: Sequence[int]) -> TokenGroup:
        sees = group.sees[list(parents)]
        past = group.past
        if (alive := sees.any(0)).mean() < 0.6:  # Most of the kept tokens are those of rows that have ended.
            kept = torch.as_tensor(np.flatnonzero(alive), device=past[0].device)
            sees = sees[:, alive]
            past = [layer.index_select(1, kept) for layer in past]
        sees = np.hstack([sees, np.eye(len(tokens), dtype=bool)])
        return TokenGroup(tokens, [group.positions[each] + 1 for each in parents], range(len(tokens)), sees, past)

    def _run(self) -> Tensor:
        network = self.backend.network
        layer = self.model.get_output_embeddings()
        return onednn.linear(network.head(run_groups(network, self._groups, remember=True)), layer.weight, layer.bias)


class PlainStepper(Stepper):
    """A stepper that uses the model's own forward pass and cache. Each row has its own copy of the cache."""

    def start(self, rows: Sequence[Row]) -> Tensor:
        self._cache: Any = None
        if self.model.config.is_encoder_decoder:
            self._encoded, self._mask = backends.encode_sources(self.model, rows)
            return self._run(torch.tensor([row.ids[row.shared :] for row in rows], device=self.model.device))
        ids, self._mask = backends.padded([row.ids for row in rows], self.model.device, "left")
        return self._run(ids)

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        kept = torch.tensor(parents, device=self.model.device)
        self._cache.reorder_cache(kept)
        self._mask = self._mask[kept]
        if self.model.config.is_encoder_decoder:
            self._encoded = self._encoded[kept]
        else:
            self._mask = functional.pad(self._mask, (0, 1), value=1)
        return self._run(torch.tensor(tokens, device=self.model.device)[:, None])

    def _run(self, ids: Tensor) -> Tensor:
        if self.model.config.is_encoder_decoder:
            given = {"decoder_input_ids": ids, "encoder_outputs": BaseModelOutput(self._encoded)}
        else:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            given = {"input_ids": ids, "position_ids": positions, "logits_to_keep": 1}
        output = self.model(**given, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return output.logits[:, -1]


def choose_stepper(backend: Backend, probes: Sequence[Row]) -> type[Stepper]:
    """Return the backend's stepper with a cache, if that gives the logits that reading each whole row again does."""

    def logits(stepper: Stepper) -> Tensor:
        tokens = probes[-1].ids
        # Rows branch and end, as they do in sampling.
        steps = [stepper.start(probes), stepper.advance([0, 0, 3], tokens[1:4]), stepper.advance([1, 2], tokens[4:6])]
        return torch.cat(steps)

    cached = SharedStepper if isinstance(backend, PrefixTries) else PlainStepper
    if problem := backends.mismatch(
        lambda: logits(cached(backend)) - logits(Stepper(backend)), backends.tolerance(backend.model)
    ):
        log.warning("This model's cache cannot be used (%s). It generates without one, which is slow.", problem)
    return Stepper if problem else cached


class SamplingJob(NamedTuple):
    """One input to sample from. `source` is the user's text in it."""

    row: Row
    samples: int
    seed: int
    max_tokens: int
    source: str


class _Branch(NamedTuple):
    """The samples of one job that have drawn the same tokens so far."""

    job: int
    tokens: Tokens
    samples: np.ndarray


def sample(
    stepper: Stepper,
    jobs: Sequence[SamplingJob],
    decoding: Decoding,
    decode: Callable[[list[Tokens]], list[str]],
    end_ids: frozenset[int | None],
) -> list[list[str]]:
    """Return each job's samples. Those that agree so far share a row, and finished rows leave."""
    # A sample's draws depend on its job's seed and its own number alone.
    draws = [np.random.default_rng(job.seed).random((job.samples, job.max_tokens)) for job in jobs]
    outputs = [[""] * job.samples for job in jobs]
    branches = [_Branch(index, (), np.arange(job.samples)) for index, job in enumerate(jobs)]
    logits = stepper.start([job.row for job in jobs])
    while True:
        check_time()
        top = logits.topk(min(decoding.top_k, logits.shape[1]))
        bounds = top.values.float().softmax(-1).cumsum(-1).cpu().numpy()
        choices = top.indices.tolist()
        if not np.isfinite(bounds).all():
            raise RunError("The task LM gave NaN or infinite logits while generating. Check the model's weights.")
        grown = []
        for parent, branch in enumerate(branches):
            ranks = bounds[parent, :-1].searchsorted(draws[branch.job][branch.samples, len(branch.tokens)])
            for rank in np.unique(ranks):
                tokens = (*branch.tokens, choices[parent][rank])
                grown.append((parent, _Branch(branch.job, tokens, branch.samples[ranks == rank])))
        texts = decode([each.tokens[:-1] if each.tokens[-1] in end_ids else each.tokens for _, each in grown])
        parents = []
        branches = []
        for (parent, branch), raw in zip(grown, texts, strict=True):
            job = jobs[branch.job]
            text, done = cut(raw, decoding, job.source)
            if done or branch.tokens[-1] in end_ids or len(branch.tokens) >= job.max_tokens:
                for number in branch.samples:
                    outputs[branch.job][number] = text
            else:
                parents.append(parent)
                branches.append(branch)
        if not branches:
            return outputs
        logits = stepper.advance(parents, [branch.tokens[-1] for branch in branches])
