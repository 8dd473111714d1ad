"""The task LM's interface, as requests to a server."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from promptopt.errors import ServerDown, UserError
from promptopt.models.endpoint.client import Body, Client
from promptopt.models.endpoint.journal import Entry, Journal
from promptopt.models.endpoint.replies import CHARACTERS_A_TOKEN, Reply, scores_from_log_probs, scores_from_text
from promptopt.models.interface import Decoding, Input, Kind, Precision, Request, Usage, before_answer
from promptopt.models.outputs import cut, source_text, token_limit

log = logging.getLogger(__name__)

# Without log-probabilities, a label word is looked for in a reply of this length.
ANSWER_TOKENS = 16
# The API has no top-k, so sampling keeps this share of the probability instead.
TOP_P = 0.9
WARN_AFTER_INPUTS = 32


def request_body(name: str, text: str, chat: bool, max_tokens: int, logprobs: int = 0) -> Body:
    body: Body = {"model": name, "max_tokens": max_tokens, "temperature": 0}
    body |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    if logprobs:
        body |= {"logprobs": True, "top_logprobs": logprobs} if chat else {"logprobs": logprobs}
    return body


def input_text(segments: Input, max_length: int) -> str:
    """The server's tokenizer is unknown, so the limit is in characters. The longest texts lose their ends."""
    seen = before_answer(segments)
    room = max_length * CHARACTERS_A_TOKEN - sum(len(text) for role, text in seen if role != "text")
    if room <= 0:
        raise UserError(
            "The template and prompt leave no room for the text. Shorten them, or raise task_lm.max_length."
        )
    lengths, longest = sorted(len(text) for role, text in seen if role == "text"), room
    for count, length in enumerate(lengths):
        longest = room // (len(lengths) - count)
        if length > longest:
            break
        room -= length
    return "".join(text[:longest] if role == "text" else text for role, text in seen)


class EndpointLM:
    kind: Kind = "endpoint"

    def __init__(self, client: Client, journal: Journal, usage: Usage) -> None:
        """The client's settings name the mode, as `probe` returns them."""
        self.client, self.journal, self.usage = client, journal, usage
        self.settings = client.settings
        self._logprobs = int(self.settings.logprobs)
        self._warned = False
        usage.paid = sum(entry.tokens for entry in journal.entries.values())

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        def read(reply: Reply) -> list[float] | None:
            if not self._logprobs:
                return scores_from_text(reply.text, words)
            if reply.text.strip() and not reply.top:
                raise ServerDown(f"The server at {self.settings.url} has stopped giving log-probabilities.")
            # Some tokenizers start a chat reply with a space, which its label words lack.
            bare = {token.lstrip(): value for token, value in reply.top.items() if self.settings.chat is True}
            return scores_from_log_probs(bare | reply.top, words)

        length = 1 if self._logprobs else ANSWER_TOKENS + max(map(len, words)) // CHARACTERS_A_TOKEN
        found = self._answers([self._body(each, length, self._logprobs) for each in inputs], read, list(words))
        self.usage.inputs += len(found)
        self.usage.unanswered += found.count(None)
        if (
            not self._warned
            and self.usage.inputs >= WARN_AFTER_INPUTS
            and 2 * self.usage.unanswered > self.usage.inputs
        ):
            self._warned = True
            replace(self.usage).report(log.warning)
        return np.array([row or [0.0] * len(words) for row in found], np.float32).reshape(len(inputs), len(words))

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        bodies, texts = [], [source_text(request.input) for request in requests]
        for request, text in zip(requests, texts, strict=True):
            body = self._body(request.input, token_limit(decoding, math.ceil(len(text) / CHARACTERS_A_TOKEN)))
            # Not every server honours `n`, so each sample is a request.
            for seed in range(request.seed, request.seed + request.samples):
                sampling = {"temperature": 1, "top_p": TOP_P, "seed": seed % 2**31}
                bodies.append(body | sampling if decoding.top_k > 1 else body)
        found = iter(self._answers(bodies, lambda reply: reply.text, None))
        return [
            [cut(raw, decoding, text)[0] for raw in islice(found, request.samples)]
            for request, text in zip(requests, texts, strict=True)
        ]

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        raise UserError("An endpoint does not show its whole vocabulary. Give the label words in task.words.")

    def whole_words(self) -> list[str]:
        return []

    def _body(self, segments: Input, max_tokens: int, logprobs: int = 0) -> Body:
        text = input_text(segments, self.settings.max_length)
        return request_body(self.settings.name, text, self.settings.chat is True, max_tokens, logprobs)

    def _answers(self, bodies: Sequence[Body], read: Callable[[Reply], Any], reading: object) -> list[Any]:
        """`reading` is whatever else decides what `read` makes of a reply."""
        keys = [hashlib.blake2b(json.dumps([body, reading]).encode(), digest_size=12).hexdigest() for body in bodies]
        known = {key: self.journal.entries[key] for key in keys if key in self.journal.entries}
        missing = list({key: body for key, body in zip(keys, bodies, strict=True) if key not in known}.items())

        def keep(index: int, reply: Reply) -> None:
            key = missing[index][0]
            known[key] = Entry(read(reply), reply.tokens)
            self.usage.paid += reply.tokens
            self.journal.add(key, known[key])

        self.client.ask_all([body for _, body in missing], keep)
        # Answers from the journal count too, so that a resumed run stops where an unbroken one would.
        self.usage.tokens += sum(entry.tokens for entry in known.values())
        return [known[key].answer for key in keys]
