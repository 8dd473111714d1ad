"""Frozen models as torch modules that ONNX can express, each with a tokenizer that takes bare texts."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from promptopt.models.backends import run_padded
from promptopt.models.embedder import Embedder, EmbedderModule
from promptopt.models.model import Input
from promptopt.models.text_model import EntailmentModule, statement

CPU = torch.device("cpu")
# It puts a text into a prompt's template.
Render = Callable[[str], Input]


class Graph(nn.Module):
    """From token ids and their mask to a reader's features."""

    tokenizer: Tokenizer


class StateGraph(Graph):
    """The input of a language model's output layer at the answer. With `wide`, its encoder's mean state too."""

    def __init__(self, lm: Any, render: Render, wide: bool = False) -> None:
        super().__init__()
        self.model, encoder = lm.load_weights(CPU)
        layer = self.model.get_output_embeddings()
        self._output = [layer]
        self._wide = wide
        self._decoder_start = encoder.decoder_start
        self.model.set_submodule(
            next(name for name, each in self.model.named_modules() if each is layer), nn.Identity()
        )
        # Two texts of one token each show which tokens the template adds.
        rows = encoder.encode([render("a"), render("the")], lm.max_length)
        first, second = (row.ids[: row.shared] if self._decoder_start else row.ids for row in rows)
        before, after = _around(first, second, encoder.words(["a"])[0])
        (read,) = rows[0].reads
        self._from_end = read >= len(before)
        self._place = read - len(first) if self._from_end else read
        self.tokenizer = encoder.for_texts(before, after, _space_before(render), lm.max_length)

    def output_rows(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """Return the weights and the bias that the output layer had for these tokens. The graph lacks that layer."""
        (layer,) = self._output
        return layer.weight[tokens], torch.zeros(len(tokens)) if layer.bias is None else layer.bias[tokens]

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


class EmbeddingGraph(Graph):
    """It gives what `Embedder` gives."""

    def __init__(self, embedder: Embedder) -> None:
        super().__init__()
        self.embedder = EmbedderModule(embedder, CPU)
        encoder = self.embedder.encoder
        limit = self.embedder.limit
        first, second = (self.embedder.tokens if encoder.chat else encoder.texts)(["a", "the"], limit)
        prefix = "" if encoder.chat else embedder.prefix
        self.tokenizer = encoder.for_texts(*_around(first, second, encoder.words(["a"])[0]), prefix, limit)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.embedder(ids, mask)


class EntailmentGraph(Graph):
    """Each claim's log-odds. The tokenizer gives the premise, and the graph puts each hypothesis after it."""

    def __init__(self, lm: Any, render: Render, claims: Sequence[str]) -> None:
        super().__init__()
        self.lm = EntailmentModule(lm, CPU)
        self._max_length = lm.max_length
        encoder = lm.encoder
        tails = []
        types = []
        for claim in claims:
            premises, hypotheses = zip(*(statement(render(text), claim) for text in ("a", "the")), strict=True)
            first, second = encoder.pairs(premises, hypotheses, lm.max_length)
            before, after = _around(first.ids, second.ids, encoder.words(["a"])[0])
            tails.append(torch.tensor(after))
            types.append(torch.tensor(first.type_ids[-len(after) :]))
        self._lengths = torch.tensor(list(map(len, tails)))
        self._tails, self._types = (nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (tails, types))
        self.tokenizer = encoder.for_texts(before, [], _space_before(render), lm.max_length)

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


def _space_before(render: Render) -> str:
    return " " if "".join(text for _, text in render("\0")).partition("\0")[0].endswith(" ") else ""


def _around(first: Any, second: Any, word: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the tokens before and after the word in which two sequences differ. A bare space may start both words."""
    before = _shared(first, second)
    after = _shared(first[::-1], second[::-1])[::-1]
    return before[:-1] if len(word) > 1 and before[-1:] == [word[0]] else before, after


def _shared(first: Any, second: Any) -> list[int]:
    """Return the tokens that two sequences start with."""
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
