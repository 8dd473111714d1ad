"""A model behind an OpenAI-compatible API: as the task LM, and as the writer of drafts of an instruction."""

import hashlib
import json
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from promptopt.errors import RunError, UserError
from promptopt.models.chat import CONTINUING, ChatLM, Messages, logit_bias
from promptopt.models.checks import about_the_proposer
from promptopt.models.endpoint import replies
from promptopt.models.endpoint.client import Client, Refused, adapted
from promptopt.models.endpoint.replies import Entry, Journal, JsonRequest, Reply
from promptopt.models.generation import MAX_NEW_TOKENS, cut, token_limit
from promptopt.models.mentions import LEAD_TOKENS, word_key
from promptopt.models.model import (
    Abilities,
    Decoding,
    Input,
    Precision,
    Request,
    Segment,
    Usage,
    before_answer,
    source_text,
)
from promptopt.models.store import Store
from promptopt.settings import ProposerSettings, TaskLMSettings

log = logging.getLogger(__name__)

# The API has no top-k, so sampling keeps this share of the probability instead.
TOP_P = 0.9
WARN_AFTER_INPUTS = 32
# A run stops when most of its recent requests fail. They must be many, and for several texts, since one
# refused text is sent with every prompt.
RECENT_REQUESTS = 256
MANY_FAILURES = 16
MANY_TEXTS = 4
BRIEF_TOKENS = 8192
DRAFT_TOKENS = 160
# Among the segments of an input, this and a role start a message.
TURN = "\0"
# In any vocabulary, each of these letters is one token.
PROBE_OPENING = "a b c d e f g h"
PROBE_TOKEN = " seven"
# A word may be a label's reply if this fraction of the replies list it.
LISTED = 0.75
# For an endpoint, any top-k above 1 means sampling.
SAMPLING = Decoding(top_k=2, stop="", max_new_tokens=DRAFT_TOKENS, first_sentence=False)


def build_request(name: str, text: str | Messages, chat: bool, max_tokens: int, logprobs: int = 0) -> JsonRequest:
    """Journal keys are hashes of this, so its fields and their order must stay. The client adapts it to a server."""
    request: JsonRequest = {"model": name, "max_tokens": max_tokens, "temperature": 0}
    if isinstance(text, str):
        request |= {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    else:
        request |= {"messages": text} | (CONTINUING if text[-1]["role"] == "assistant" else {})
    if logprobs:
        request |= {"logprobs": True, "top_logprobs": logprobs} if chat else {"logprobs": logprobs}
    return request


class EndpointLM(ChatLM):
    """It sends only the requests that the journal cannot answer.

    Its scores stay out of the shared cache, since a server may change its model and keep the name.
    """

    kind = "endpoint"
    width = replies.PLACES

    def __init__(self, settings: TaskLMSettings, store: Store, is_proposer: bool = False) -> None:
        """The settings name the route and the mode, as `probed` returns them."""
        super().__init__(settings.name, store)
        self.settings = settings
        self.max_length = settings.max_length
        chat = settings.chat is True
        self.can = Abilities(generate=True, follow_instructions=chat, chat=chat, count_tokens=True)
        self._is_proposer = is_proposer
        self._paid_for = Journal(None)
        self._warned = False
        self._tokens = cache(self._tokenize)
        # For each of the latest requests, None if it was answered, and otherwise the hash of its text.
        self._recent: deque[int | None] = deque(maxlen=RECENT_REQUESTS)

    def exported(self) -> dict[str, Any]:
        endpoint = {
            "url": str(self.settings.url),
            "logprobs": int(self.settings.logprobs),
            "extra": self.settings.extra,
        }
        return super().exported() | {"endpoint": endpoint}

    def word_key(self, word: str) -> Hashable:
        """Words that share their first token are told apart by the reply's text."""
        return word.strip() if self.settings.logprobs else word_key(word)

    def token_count(self, text: str) -> int:
        return len(text.encode()) // 3 + 2

    def check_room(self, segments: Input) -> None:
        self._longest_text(segments)

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        """The reply's text is read wherever the log-probabilities of its first token do not tell the label."""
        found: list[Any] = [None] * len(inputs)
        if self.settings.logprobs:
            read = partial(replies.first_token_scores, words=words, is_chat=self.can.chat)
            found = self._first_tokens(inputs, read, words)
        undecided = [index for index, scores in enumerate(found) if scores is None]
        length = LEAD_TOKENS + max(map(len, words))
        requests = [(self._request(inputs[index], length), source_text(inputs[index])) for index in undecided]
        for index, text in zip(undecided, self._answers(requests, lambda reply: reply.text, None), strict=True):
            found[index] = replies.scores_from_text(text, words)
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
            limit = token_limit(decoding, math.ceil(len(text) / replies.CHARACTERS_A_TOKEN))
            greedy = self._request(request.input, limit)
            # Not every server honours `n`, so each sample is a request.
            for seed in range(request.seed, request.seed + request.samples):
                sampling = {"temperature": 1, "top_p": TOP_P, "seed": seed % 2**31}
                sent.append((greedy | sampling if decoding.top_k > 1 else greedy, text))
        found = iter(self._answers(sent, lambda reply: reply.text, None))
        return [
            [cut(raw, decoding, text)[0] for raw in islice(found, request.samples)]
            for request, text in zip(requests, texts, strict=True)
        ]

    def has_states(self) -> bool:
        return bool(self.settings.logprobs)

    def states(self, inputs: Sequence[Input]) -> np.ndarray:
        """A server shows no hidden state, so the listed tokens' log-probabilities stand in for one."""

        def listed(some: Sequence[Input]) -> list[np.ndarray]:
            return [replies.listed_state(top or {}) for top in self._first_tokens(some, lambda reply: reply.top, [])]

        return self._states(f"state of {self.name}", inputs, listed)

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        return np.pad(np.stack([replies.word_row(word) for word in words]), ((0, 0), (0, 1)))

    def around_messages(self, messages: Messages) -> tuple[list[str], bool]:
        return [*(TURN + each["role"] for each in messages), ""], False

    def applies_bias(self) -> bool:
        """A bias is fitted on log-probabilities, and names tokens by their ids. A server may ignore it in silence."""
        if not (self.settings.logprobs and len(self._tokens(PROBE_TOKEN)) == 1):
            return False
        reply = self._probe([], {"logit_bias": logit_bias({self.token_id(PROBE_TOKEN): 0.0})})
        return reply is not None and reply.text.strip() == PROBE_TOKEN.strip()

    def continues_reply(self) -> bool:
        """A server that starts a new turn instead counts that turn's tokens too."""
        asked = self._probe([], {})
        opened = self._probe([{"role": "assistant", "content": PROBE_OPENING}], {})
        return bool(asked and opened and opened.tokens - asked.tokens == len(PROBE_OPENING.split()))

    def first_token(self, word: str) -> str | None:
        starts = (word[:end] for end in range(len(word), 0, -1) if word[:end].strip())
        return next((start for start in starts if self._tokens(start) == self._tokens(word)[:1] != []), None)

    def token_id(self, token: str) -> int:
        return int(self._tokens(token)[0])

    def next_words(self, inputs: Sequence[Input], is_allowed: Callable[[str], bool]) -> tuple[list[str], np.ndarray]:
        """These are the words that most replies list. Where one is not listed, it gets the list's lowest score."""
        lists = [top or {"": 0.0} for top in self._first_tokens(inputs, lambda reply: reply.top, [])]
        counts = Counter(token for top in lists for token in top)
        words = [x for x, count in counts.items() if count >= LISTED * len(lists) and is_allowed(" " + x.lstrip())]
        # A reply is mapped to its label without its space, so only one spelling may serve.
        words = list({word.strip(): word for word in words}.values())
        lowest = [min(top.values()) for top in lists]
        return words, np.array([[top.get(x, low) for x in words] for top, low in zip(lists, lowest, strict=True)])

    def under_bias(self, inputs: Sequence[Input], offsets: Mapping[str, float], ids: Sequence[int]) -> np.ndarray:
        """A list may lack these tokens, so the very request that is exported is sent."""
        bias = {"logit_bias": logit_bias(dict(zip(ids, offsets.values(), strict=True)))}
        requests = [(self._request(each, 1) | bias, source_text(each)) for each in inputs]
        said = self._answers(requests, lambda reply: reply.text.strip(), None)
        return np.array([[0.0 if text == x.strip() else replies.UNSAID_SCORE for x in offsets] for text in said])

    def request_fields(self, max_tokens: int | None) -> dict[str, Any]:
        """These are the user's own fields, and the changes that the server has turned out to need."""
        plain = {"temperature": 0, "max_tokens": max_tokens or MAX_NEW_TOKENS}
        sent = adapted(plain, self._loaded.changes if self._loaded else frozenset(), self.settings.extra)
        return {name: sent.get(name) for name in plain | sent if sent.get(name) != plain.get(name)}

    def _tokenize(self, word: str) -> list[int]:
        """SentencePiece adds a space to the start of a string, so a spaced word is read after an anchor."""
        if word.startswith(" "):
            return list(self.loaded.tokenize("a" + word)[len(self._tokens("a")) :])
        return list(self.loaded.tokenize(word))

    def _probe(self, opening: Messages, fields: JsonRequest) -> Reply | None:
        messages = [{"role": "user", "content": "Say the alphabet."}, *opening]
        try:
            reply: Reply = self.loaded.send(build_request(self.name, messages, True, 1) | fields)
        except Refused:
            return None
        return None if reply.failure else reply

    def _open(self) -> Client:
        client = self._resources.enter_context(closing(Client(self.settings, is_proposer=self._is_proposer)))
        log.info("Sending requests for %s to %s", self.name, client.url)
        if self._paid_for.path != self.journal:
            self._paid_for = Journal(self.journal)
            self.usage.paid += sum(entry.tokens for entry in self._paid_for.entries.values())
        return client

    def _longest_text(self, segments: Input) -> int:
        """The server's tokenizer is unknown, so the limit is in characters. The longest texts lose their ends."""
        seen = before_answer(segments)
        room = self.max_length * replies.CHARACTERS_A_TOKEN - sum(len(text) for role, text in seen if role != "text")
        if room <= 0:
            raise UserError(
                "The template and prompt leave no room for the text. Shorten them, or raise task_lm.max_length."
            )
        lengths = sorted(len(text) for role, text in seen if role == "text")
        while len(lengths) > 1 and lengths[0] <= room // len(lengths):
            room -= lengths.pop(0)
        return room // max(len(lengths), 1)

    def _cut_texts(self, segments: Input) -> list[str]:
        longest = self._longest_text(segments)
        return [text for role, text in before_answer(segments) if role == "text" and len(text) > longest]

    def _request(self, segments: Input, max_tokens: int, logprobs: int = 0) -> JsonRequest:
        self._count_cuts([segments])
        longest = self._longest_text(segments)
        roles = []
        contents = [""]
        for role, text in before_answer(segments):
            if role == "template" and text.startswith(TURN):
                roles.append(text.removeprefix(TURN))
                contents.append("")
            else:
                contents[-1] += text[:longest] if role == "text" else text
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents[1:], strict=True)]
        return build_request(self.name, messages or contents[0], self.can.chat, max_tokens, logprobs)

    def _first_tokens(self, inputs: Sequence[Input], read: Callable[[Reply], Any], words: Sequence[str]) -> list[Any]:
        requests = [(self._request(each, 1, int(self.settings.logprobs)), source_text(each)) for each in inputs]
        return self._answers(requests, read, list(words))

    def _answers(
        self, requests: Sequence[tuple[JsonRequest, str]], read: Callable[[Reply], Any], words: list[str] | None
    ) -> list[Any]:
        """Return what `read` makes of each reply, or "" where there was none. Each request comes with its text."""
        client = self.loaded
        contents = (json.dumps([request | self.settings.extra, words]) for request, _ in requests)
        keys = [hashlib.blake2b(content.encode(), digest_size=12).hexdigest() for content in contents]
        known = {key: self._paid_for.entries[key] for key in keys if key in self._paid_for.entries}
        missing = list({key: each for key, each in zip(keys, requests, strict=True) if key not in known}.items())
        # Requests that start alike follow each other, so that the server's prefix cache serves them.
        missing.sort(key=lambda each: replies.prompt_of(each[1][0]))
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
                self._paid_for.add(key, known[key])

        client.send_all([request for _, (request, _) in missing], keep)
        # Answers from the journal count too, so that a resumed run stops where an unbroken one would.
        self.usage.tokens += sum(entry.tokens for entry in known.values())
        self.usage.inputs += len(keys)
        self.usage.failed.update(failures[key] for key in keys if key in failures)
        return [known[key].answer for key in keys]

    def _check_failures(self, cause: str) -> None:
        failed = [text for text in self._recent if text is not None]
        count = len(self._recent)
        if len(failed) >= MANY_FAILURES and 2 * len(failed) > count and len(set(failed)) >= MANY_TEXTS:
            raise RunError(f"{len(failed)} of the last {count} requests to {self.loaded.url} went unanswered. {cause}")


class Drafter:
    """It sends a brief to the proposer's server, and adds the tokens to the run's `usage`."""

    def __init__(self, proposer: ProposerSettings, task_lm: TaskLMSettings, journal: Path | None, usage: Usage) -> None:
        """The proposer takes its timeout and its retries from `task_lm`."""
        own = proposer.model_dump(exclude={"kind"}) | {"chat": True, "logprobs": 0, "max_length": BRIEF_TOKENS}
        self._usage = usage
        self._lm = EndpointLM(task_lm.model_copy(update=own), Store(None), is_proposer=True)
        self._lm.journal = journal
        with about_the_proposer():
            self._lm.load()
        usage.paid += self._lm.usage.paid

    def drafts(self, brief: str, count: int, seed: int) -> list[str]:
        self._lm.usage = Usage()
        with about_the_proposer():
            (found,) = self._lm.generate(
                [Request((Segment("prompt", brief), Segment("answer")), count, seed)], SAMPLING
            )
        self._usage.tokens += self._lm.usage.tokens
        self._usage.paid += self._lm.usage.paid
        return found

    def close(self) -> None:
        self._lm.close()
