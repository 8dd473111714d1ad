"""A head as a torch module that ONNX can express. Each reader's graph has a tokenizer that takes bare texts."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from promptopt.data.examples import Example
from promptopt.heads.head import Head
from promptopt.heads.readers import UNJUDGED, EntailmentReader, Reader
from promptopt.models.backends import run_padded
from promptopt.models.embedder import EmbedderModule
from promptopt.models.model import Input
from promptopt.models.text_model import EntailmentModule, statement

CPU = torch.device("cpu")


class HeadGraph(nn.Module):
    """It takes each reader's ids and mask, and then whether the rows are the windows of one text."""

    def __init__(self, head: Head, task_lm: str, sizes: list[int]) -> None:
        """Each label has `sizes` of the head's scores: one, or one for each of its words."""
        super().__init__()
        self.graphs = nn.ModuleList(map(reader_graph, head.readers))
        # Their keys are the prefixes of the readers' inputs and files.
        self.tokenizers: dict[str, Any] = {}
        # For a reader that judges only some labels: its embedder's place, the claims' embeddings, and how many.
        self._shortlists: dict[int, tuple[int, Tensor, int]] = {}
        for index, (reader, model) in enumerate(zip(head.readers, head.models, strict=True)):
            prefix = "embedder_" if reader.kind == "embedding" else ""
            if prefix in self.tokenizers or not (prefix or model.name == task_lm):
                prefix = f"reader{index}_"
            self.tokenizers[prefix] = self.graphs[index].tokenizer
            if isinstance(reader, EntailmentReader) and reader.shortlist and (embedder := reader.embedder):
                claims = torch.tensor(embedder.model.embed(reader.claims))
                self._shortlists[index] = head.readers.index(embedder), claims, reader.shortlist
        self._head = head
        self._sizes = sizes

    def forward(self, *given: Tensor) -> Tensor:
        features = [graph(*given[2 * index : 2 * index + 2]) for index, graph in enumerate(self.graphs)]
        for index, (embedder, claims, count) in self._shortlists.items():
            likeness = features[embedder] @ claims.T
            features[index] = features[index].masked_fill(likeness < likeness.topk(count).values[:, -1:], UNJUDGED)
        windows = self._head.windows
        weights = torch.ones_like(features[0][:, 0])
        if windows.embedder and windows.centroids is not None:
            embeddings = features[self._head.readers.index(windows.embedder)]
            weights = (embeddings @ torch.tensor(windows.centroids).float().T).amax(1).softmax(0)
        # Of two windows with the same weight, the earlier ranks first.
        places = torch.arange(weights.shape[0])
        ranks = ((weights > weights[:, None]) | ((weights == weights[:, None]) & (places < places[:, None]))).sum(1)
        for index, reader in enumerate(self._head.readers):
            most = None if reader.kind == "embedding" else windows.lm_windows
            own = weights if most is None else weights * (ranks < most)
            features[index] = torch.where(given[-1], (own / own.sum())[None] @ features[index], features[index])
        found = _probabilities(features, np.hstack(self._head.weights), self._head.bias)
        # Every reader has run, so the exits save no time here. They make the answers those of `predict`.
        for each in reversed(self._head.exits):
            early = _probabilities(features, each.weights, each.bias)
            found = torch.where(early.amax(1, True) >= each.threshold, early, found)
        return torch.stack([each.sum(1) for each in found.split(self._sizes, 1)], 1)


def reader_graph(reader: Reader) -> nn.Module:
    """It goes from token ids and their mask to the reader's features."""
    return {"embedding": EmbeddingGraph, "entailment": EntailmentGraph}.get(reader.kind, StateGraph)(reader)


class StateGraph(nn.Module):
    """It gives the input of a language model's output layer at the answer, and for some the encoder's mean state."""

    def __init__(self, reader: Any) -> None:
        super().__init__()
        lm = reader.model
        self.model, encoder = lm.load_weights(CPU)
        layer = self.model.get_output_embeddings()
        self._wide = reader.kind == "encoder_decoder"
        self._decoder_start = encoder.decoder_start
        self.model.set_submodule(
            next(name for name, each in self.model.named_modules() if each is layer), nn.Identity()
        )
        # Two texts of one token each show which tokens the template adds.
        rows = encoder.encode([_render(reader, "a"), _render(reader, "the")], lm.max_length)
        first, second = (row.ids[: row.shared] if self._decoder_start else row.ids for row in rows)
        before, after = _around(first, second, encoder.words(["a"])[0])
        (read,) = rows[0].reads
        self._from_end = read >= len(before)
        self._place = read - len(first) if self._from_end else read
        self.tokenizer = encoder.for_texts(before, after, _space_before(reader), lm.max_length)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        if not self._decoder_start:
            states = run_padded(self.model, ids, mask, use_cache=False).logits
            places = mask.sum(1) * int(self._from_end) + self._place
            return states.gather(1, places[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
        start = 0 * ids[:, :1] + torch.tensor(self._decoder_start)
        output = run_padded(self.model, ids, mask, decoder_input_ids=start, use_cache=False)
        if not self._wide:
            return output.logits[:, -1]
        halves = output.logits[:, -1], (output.encoder_last_hidden_state * mask[..., None]).sum(1)
        return torch.cat([nn.functional.normalize(each) for each in halves], 1)


class EmbeddingGraph(EmbedderModule):
    """It gives what `Embedder` gives."""

    def __init__(self, reader: Any) -> None:
        super().__init__(reader.model, CPU)
        encoder = self.encoder
        first, second = (self.tokens if encoder.chat else encoder.texts)(["a", "the"], self.limit)
        prefix = "" if encoder.chat else self.prefix
        self.tokenizer = encoder.for_texts(*_around(first, second, encoder.words(["a"])[0]), prefix, self.limit)


class EntailmentGraph(nn.Module):
    """Each claim's log-odds. The tokenizer gives the premise, and the graph puts each hypothesis after it."""

    def __init__(self, reader: Any) -> None:
        super().__init__()
        lm = reader.model
        self.lm = EntailmentModule(lm, CPU)
        self._max_length = lm.max_length
        encoder = lm.encoder
        tails = []
        types = []
        for claim in reader.claims:
            premises, hypotheses = zip(*(statement(_render(reader, text), claim) for text in ("a", "the")), strict=True)
            first, second = encoder.pairs(premises, hypotheses, lm.max_length)
            before, after = _around(first.ids, second.ids, encoder.words(["a"])[0])
            tails.append(torch.tensor(after))
            types.append(torch.tensor(first.type_ids[-len(after) :]))
        self._lengths = torch.tensor(list(map(len, tails)))
        self._tails, self._types = (nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (tails, types))
        self.tokenizer = encoder.for_texts(before, [], _space_before(reader), lm.max_length)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        claims, longest = self._tails.shape
        rows = ids.shape[0]
        ids = nn.functional.pad(ids, (0, longest))
        kept = torch.minimum(mask.sum(1, keepdim=True), self._max_length - self._lengths)
        # [rows, claims, tokens]: each position's place in the hypothesis, which is negative in the premise.
        places = torch.arange(ids.shape[1]) - kept[..., None]
        tails, types = (
            x.expand(rows, -1, -1).gather(2, places.clamp(0, longest - 1)) for x in (self._tails, self._types)
        )
        parts = torch.where(places < 0, ids[:, None], tails), places < self._lengths[:, None], types * (places >= 0)
        return self.lm(*(each.flatten(0, 1).long()[:, : self._max_length] for each in parts))[:, 0].reshape(-1, claims)


def _probabilities(features: list[Tensor], weights: np.ndarray, bias: np.ndarray) -> Tensor:
    read = torch.cat(features, 1)[:, : weights.shape[1]]
    return (read @ torch.tensor(weights).float().T + torch.tensor(bias).float()).softmax(1)


def _render(reader: Any, text: str) -> Input:
    return reader.prompt.render(Example({reader.prompt.template.slots[0]: text}, ""))


def _space_before(reader: Any) -> str:
    return " " if "".join(text for _, text in _render(reader, "\0")).partition("\0")[0].endswith(" ") else ""


def _around(first: Any, second: Any, word: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the tokens before and after the word in which two sequences differ. A bare space may start both words."""
    before = _shared(first, second)
    after = _shared(first[::-1], second[::-1])[::-1]
    return before[:-1] if len(word) > 1 and before[-1:] == [word[0]] else before, after


def _shared(first: Any, second: Any) -> list[int]:
    """Return the tokens that two sequences start with."""
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
