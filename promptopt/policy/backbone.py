"""The backbone is the frozen LM under the adaptor. It is no torch module, so `train()` and `state_dict()` miss it."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, DynamicCache

from promptopt import onednn
from promptopt.deadline import check_time
from promptopt.errors import UserError
from promptopt.pretrained import Pretrained, find
from promptopt.prompts.words import is_whole_word

# With a prompt for each input, the policy reads this much of it.
INPUT_TOKENS = 128


def find_backbone(name: str, revision: str | None) -> Pretrained:
    source = find(name, revision, "policy_lm.name")
    config = source.config
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise UserError(
            f"policy_lm.name must be a causal model such as GPT-2, but {name} is a {config.model_type} model."
        )
    return source


def prompt_tokens(tokenizer: Any, prompt: str) -> list[int]:
    """The policy writes a space before the first word too."""
    text = prompt.strip()
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return list(tokenizer(" " + text, **options).input_ids) if text else []


class Backbone:
    """The backbone holds the policy LM, and knows the tokens that a prompt may use."""

    def __init__(self, source: Pretrained, device: torch.device, bans: Callable[[str], bool] | None = None) -> None:
        self._bans = bans or (lambda text: False)
        self.tokenizer = source.tokenizer
        self.device = device
        self.source = source
        self.revision = source.hub_revision

    @cached_property
    def model(self) -> Any:
        """Its weights load only when a run samples."""
        check_time()
        model = self.source.load(AutoModelForCausalLM, self.device)
        onednn.speed_up(model)
        return model

    @property
    def head(self) -> Tensor:
        """The output layer's weights are [vocabulary, width]."""
        return self.model.get_output_embeddings().weight

    @cached_property
    def pieces(self) -> dict[str, int]:
        """These tokens may be sampled. They are printable, are not special or banned, and survive decoding."""
        backend = self.tokenizer.backend_tokenizer
        ids = sorted(set(range(backend.get_vocab_size())) - set(self.tokenizer.all_special_ids))
        texts = backend.decode_batch([[i] for i in ids])
        again = backend.encode_batch_fast(texts, add_special_tokens=False)
        return {
            text: i
            for i, text, encoding in zip(ids, texts, again, strict=True)
            if encoding.ids == [i] and text.isprintable() and text.strip() and "\ufffd" not in text
            if not self._bans(text)
        }

    @cached_property
    def words(self) -> dict[str, int]:
        """These are the pieces that are a space and a whole, inoffensive word."""
        return {text: i for text, i in self.pieces.items() if is_whole_word(text)}

    def tokens_and_rows(self, pieces: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return each piece's token and row of the head. A piece of several tokens has the last, and their mean row."""
        split = [[self.pieces[piece]] if piece in self.pieces else self.encode(piece) for piece in pieces]
        tokens = torch.tensor([each[-1] for each in split], device=self.device)
        rows = self.head[tokens]
        for index, each in enumerate(split):
            if each[1:]:
                rows[index] = self.head[each].mean(0)
        return tokens, rows

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)

    def split(self, prompt: str) -> list[str | None]:
        """Split a prompt into the pieces that would write it, with None for a token that is never sampled."""
        texts = self.tokenizer.backend_tokenizer.decode_batch([[i] for i in prompt_tokens(self.tokenizer, prompt)])
        return [text if text in self.pieces else None for text in texts]

    def start(self, context: str) -> list[int]:
        """Return the tokens that a prompt of words follows."""
        return [self.tokenizer.eos_token_id or 0, *prompt_tokens(self.tokenizer, context)]

    def decoding(self, context: str, texts: Sequence[str] = ("",), room: int = 0) -> "Sequences":
        """Start a sequence for each text, which has read the context and the text's start, with `room` for more."""
        start = self.start(context)
        limit = min(INPUT_TOKENS, self.source.positions - len(start) - room)
        rows = [torch.tensor(start + prompt_tokens(self.tokenizer, text)[:limit]) for text in texts]
        ids, mask = (pad_sequence(each, True, 0, "left") for each in (rows, [torch.ones_like(row) for row in rows]))
        return Sequences(self.model, ids.to(self.device), None if mask.all() else mask.to(self.device))

    def reading(self, tokens: Sequence[int], count: int) -> "Sequences":
        """Start `count` sequences that have read these tokens."""
        return Sequences(self.model, torch.tensor([tokens], device=self.device), None, self._has_plain_cache).repeated(
            count
        )

    @cached_property
    def _has_plain_cache(self) -> bool:
        """A key-value cache gives most models' own states, but not those of a recurrent one, such as Mamba."""
        tokens = torch.arange(1, 4, device=self.device)[None]
        try:
            cached = Sequences(self.model, tokens[:, :2], None).repeated(2)
            cached.advance(tokens[0, 2].repeat(2))
        except Exception:  # each model family fails in its own way
            return False
        return torch.allclose(cached.hidden, Sequences(self.model, tokens, None, use_cache=False).hidden, atol=1e-2)

    @torch.no_grad()
    def next_log_probs(self, contexts: Sequence[Sequence[int]], tokens: Sequence[int]) -> Tensor:
        """Return the frozen model's own predictions [contexts, tokens], after contexts of one length."""
        found = []
        for batch in torch.tensor(contexts, device=self.device).split(256):
            hidden = self.model.base_model(input_ids=batch, use_cache=False).last_hidden_state[:, -1]
            found.append((hidden @ self.head.T).log_softmax(-1)[:, list(tokens)])
        return torch.cat(found).cpu()


class Sequences:
    """These sequences grow one token at a time. With a cache, each token passes through the backbone once."""

    def __init__(self, model: Any, start: Tensor, mask: Tensor | None, use_cache: bool = True) -> None:
        """`mask` is 0 where a shorter sequence is padded on the left."""
        self._model = model
        self._tokens = start
        self._mask = mask
        self._cache = DynamicCache(config=model.config) if use_cache else None
        self.hidden = self._read(start)  # [sequences, width]

    def repeated(self, count: int) -> "Sequences":
        """Return `count` copies of all the sequences, one after another, to go on in different ways."""
        rows = torch.arange(len(self.hidden), device=self.hidden.device).repeat(count)
        copies = copy.copy(self)
        copies.hidden = self.hidden[rows]
        copies._tokens = self._tokens[rows]
        copies._mask = None if self._mask is None else self._mask[rows]
        if self._cache is not None:
            copies._cache = copy.deepcopy(self._cache)
            copies._cache.batch_select_indices(rows)
        return copies

    def advance(self, tokens: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None]], 1)
        self._mask = None if self._mask is None else functional.pad(self._mask, (0, 1), value=1)
        self.hidden = self._read(self._tokens if self._cache is None else tokens[:, None])

    @torch.no_grad()
    def _read(self, tokens: Tensor) -> Tensor:
        check_time()
        options = {} if self._cache is None else {"cache": self._cache, "use_cache": True}
        if self._mask is not None:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            options |= {"attention_mask": self._mask, "position_ids": positions}
        return self._model.base_model(input_ids=tokens, **options).last_hidden_state[:, -1]
