"""The task LM's interface, as requests to a server."""

import hashlib
import json
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from promptopt.errors import RunError, UserError
from promptopt.models.endpoint.client import Client
from promptopt.models.endpoint.journal import Entry, Journal
from promptopt.models.endpoint.replies import (
    CHARACTERS_A_TOKEN,
    JsonRequest,
    Reply,
    is_undecided,
    listed_state,
    scores_from_log_probs,
    scores_from_text,
    word_row,
)
from promptopt.models.interface import Decoding, Input, Kind, Precision, Request, Usage, before_answer, source_text
from promptopt.models.outputs import LEAD_TOKENS, cut, token_limit

log = logging.getLogger(__name__)

# The API has no top-k, so sampling keeps this share of the probability instead.
TOP_P = 0.9
WARN_AFTER_INPUTS = 32
# A run stops when most of its recent requests fail. They must be many, and for several texts, since one
# refused text is sent with every prompt.
RECENT_REQUESTS = 256
MANY_FAILURES = 16
MANY_TEXTS = 4


def build_request(name: str, text: str, chat: bool, max_tokens: int, logprobs: int = 0) -> JsonRequest:
    """Journal keys are hashes of this, so its fields and their order must stay. dialect.py adapts it to a server."""
    request: JsonRequest = {"model": name, "max_tokens": max_tokens, "temperature": 0}
    request |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    if logprobs:
        request |= {"logprobs": True, "top_logprobs": logprobs} if chat else {"logprobs": logprobs}
    return request


def input_text(segments: Input, max_length: int, usage: Usage | None = None) -> str:
    """The server's tokenizer is unknown, so the limit is in characters. The longest texts lose their ends."""
    seen = before_answer(segments)
    room = max_length * CHARACTERS_A_TOKEN - sum(len(text) for role, text in seen if role != "text")
    if room <= 0:
        raise UserError(
            "The template and prompt leave no room for the text. Shorten them, or raise task_lm.max_length."
        )
    lengths = sorted(len(text) for role, text in seen if role == "text")
    longest = room
    for count, length in enumerate(lengths):
        longest = room // (len(lengths) - count)
        if length > longest:
            break
        room -= length
    if usage:
        usage.cut.update(hash(text) for role, text in seen if role == "text" and len(text) > longest)
    return "".join(text[:longest] if role == "text" else text for role, text in seen)


class EndpointLM:
    """A task LM behind an OpenAI-compatible server. It sends only the requests that the journal cannot answer."""

    kind: Kind = "endpoint"

    def __init__(self, client: Client, journal: Journal, usage: Usage) -> None:
        """The client's settings name the mode, as `probe` returns them."""
        self.client = client
        self.journal = journal
        self.usage = usage
        self.settings = client.settings
        self._logprobs = int(self.settings.logprobs)
        self._warned = False
        # For each of the latest requests, None if it was answered, and otherwise the hash of its text.
        self._recent: deque[int | None] = deque(maxlen=RECENT_REQUESTS)
        usage.paid = sum(entry.tokens for entry in journal.entries.values())

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """The reply's text is read wherever the log-probabilities of its first token do not tell the label."""
        found = self._first_token_scores(inputs, words) if self._logprobs else [None] * len(inputs)
        undecided = [index for index, scores in enumerate(found) if scores is None]
        length = LEAD_TOKENS + max(map(len, words))
        requests = [(self._request(inputs[index], length), source_text(inputs[index])) for index in undecided]
        for index, text in zip(undecided, self._answers(requests, lambda reply: reply.text, None), strict=True):
            found[index] = scores_from_text(text, words)
            if found[index] is None:
                self.usage.note_unanswered(inputs[index], text)
        usage = self.usage
        usage.searched += len(inputs)
        if not self._warned and usage.searched >= WARN_AFTER_INPUTS and 2 * usage.unanswered > usage.searched:
            self._warned = True
            replace(usage, failed=Counter(), cut=set()).report(log.warning, quote=False)
        return np.array([row or [0.0] * len(words) for row in found], np.float32).reshape(len(inputs), len(words))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        sent = []
        texts = [source_text(request.input) for request in requests]
        for request, text in zip(requests, texts, strict=True):
            greedy = self._request(request.input, token_limit(decoding, math.ceil(len(text) / CHARACTERS_A_TOKEN)))
            # Not every server honours `n`, so each sample is a request.
            for seed in range(request.seed, request.seed + request.samples):
                sampling = {"temperature": 1, "top_p": TOP_P, "seed": seed % 2**31}
                sent.append((greedy | sampling if decoding.top_k > 1 else greedy, text))
        found = iter(self._answers(sent, lambda reply: reply.text, None))
        return [
            [cut(raw, decoding, text)[0] for raw in islice(found, request.samples)]
            for request, text in zip(requests, texts, strict=True)
        ]

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        raise UserError("An endpoint does not show its whole vocabulary. Give the label words in task.words.")

    def states(self, inputs: Sequence[Input], precision: Precision) -> np.ndarray:
        """A server shows no hidden state, so the listed tokens' log-probabilities stand in for one."""
        requests = [(self._request(each, 1, self._logprobs), source_text(each)) for each in inputs]
        return np.stack([listed_state(top or {}) for top in self._answers(requests, lambda reply: reply.top, [])])

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        return np.pad(np.stack([word_row(word) for word in words]), ((0, 0), (0, 1)))

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        return self.score(inputs, words, precision)

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        raise UserError("An endpoint does not show an encoder's states.")

    def fingerprint(self) -> None:
        return None

    def has_states(self) -> bool:
        return self._logprobs > 0

    def whole_words(self) -> list[str]:
        return []

    def _first_token_scores(self, inputs: Sequence[Input], words: Sequence[str]) -> list[Any]:
        """An input gets None if its first token does not tell the label."""
        is_chat = self.settings.chat is True

        def read(reply: Reply) -> list[float] | None:
            # Some tokenizers start a chat reply with a space, which its label words lack.
            top = {token.lstrip(): value for token, value in reply.top.items() if is_chat} | reply.top
            scores = scores_from_log_probs(top, words)
            return None if scores is None or is_undecided(top, words, scores, is_chat) else scores

        requests = [(self._request(each, 1, self._logprobs), source_text(each)) for each in inputs]
        return self._answers(requests, read, list(words))

    def _request(self, segments: Input, max_tokens: int, logprobs: int = 0) -> JsonRequest:
        text = input_text(segments, self.settings.max_length, self.usage)
        return build_request(self.settings.name, text, self.settings.chat is True, max_tokens, logprobs)

    def _answers(
        self, requests: Sequence[tuple[JsonRequest, str]], read: Callable[[Reply], Any], words: list[str] | None
    ) -> list[Any]:
        """What `read` makes of each reply, or "" where there was none to read. Each request comes with its text."""
        contents = (json.dumps([request | self.settings.extra, words]) for request, _ in requests)
        keys = [hashlib.blake2b(content.encode(), digest_size=12).hexdigest() for content in contents]
        known = {key: self.journal.entries[key] for key in keys if key in self.journal.entries}
        missing = list({key: each for key, each in zip(keys, requests, strict=True) if key not in known}.items())
        failures: dict[str, str] = {}
        self._recent.extend([None] * len(known))

        def keep(index: int, reply: Reply) -> None:
            key, (_, text) = missing[index]
            known[key] = Entry("" if reply.failure else read(reply), reply.tokens)
            self.usage.paid += reply.tokens
            # A task without data has no texts, so there each request counts as its own.
            self._recent.append(hash(text or key) if reply.failure else None)
            if reply.failure:  # it stays out of the journal, so that a resumed run asks again
                failures[key] = reply.failure
                self.usage.failed_texts.add(hash(text))
                self._check_failures(reply.failure)
            else:
                self.journal.add(key, known[key])

        self.client.send_all([request for _, (request, _) in missing], keep)
        # Answers from the journal count too, so that a resumed run stops where an unbroken one would.
        self.usage.tokens += sum(entry.tokens for entry in known.values())
        self.usage.inputs += len(keys)
        self.usage.failed.update(failures[key] for key in keys if key in failures)
        return [known[key].answer for key in keys]

    def _check_failures(self, cause: str) -> None:
        failed = [text for text in self._recent if text is not None]
        count = len(self._recent)
        if len(failed) >= MANY_FAILURES and 2 * len(failed) > count and len(set(failed)) >= MANY_TEXTS:
            raise RunError(f"{len(failed)} of the last {count} requests to {self.client.url} went unanswered. {cause}")
