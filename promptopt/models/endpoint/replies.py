"""Reading a server's reply, finding the label words in it, and keeping what was read."""

import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from promptopt.errors import RunError, UserError
from promptopt.models.mentions import named_label, without_thought, word_key

# For a server that reports no usage.
CHARACTERS_A_TOKEN = 4
# A listed token stands for a longer word only if it has this many of its letters.
SHORTEST_START = 3
UNLISTED_PENALTY = 1.0
UNSAID_SCORE = -10.0
LOWEST_LOG_PROB = -100.0
# The width of a listed state. Exports hold weights for these places, so they must not change.
PLACES = 2048
# The causes of an input going unanswered, each with what to do about it.
FILTERED = "The server's content filter refused them. Remove such rows, or use a server that accepts them."
NO_LOG_PROBS = "The replies had no log-probabilities. Fix the provider with task_lm.extra, or set task_lm.logprobs=0."
UNFINISHED_THOUGHT = (
    "The model spent all its output tokens on reasoning. Limit that, as with task_lm.extra.reasoning_effort=low, "
    "or allow more with task_lm.extra.max_tokens. To classify, such a model needs task_lm.logprobs=0."
)
# How providers word a refusal of the input's content.
FILTER = re.compile(
    r"content[ _-]?(filter|policy|management|exists risk)|invalid_prompt|moderation|flagged|data_inspection|prohibited",
    re.IGNORECASE,
)
JOURNAL_FORMAT = 1
JsonRequest = dict[str, Any]


class Reply(NamedTuple):
    """What promptopt keeps of a server's reply."""

    # The answer, without any reasoning.
    text: str
    # The likeliest first tokens of the answer and their log-probabilities, where the server gave them.
    top: dict[str, float]
    tokens: int
    # Why the reply holds no answer, if it does not.
    failure: str | None = None


def prompt_of(request: JsonRequest) -> str:
    return "\n".join(each["content"] for each in request["messages"]) if "messages" in request else request["prompt"]


def parse_reply(content: bytes, request: JsonRequest) -> Reply:
    """Raises ValueError for anything but a whole completion."""
    try:
        reply = json.loads(content)
        if FILTER.search(str(reply.get("error"))):  # routers report a provider's refusal with status 200
            return Reply("", {}, 0, FILTERED)
        choice = reply["choices"][0]
        usage = reply.get("usage") or {}
        ending = str(choice.get("finish_reason"))
        message = choice.get("message") or {}
        tokens = usage.get("total_tokens") or usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
        if FILTER.search(ending) or ending == "refusal" or message.get("refusal"):
            return Reply("", {}, int(tokens), FILTERED)
        # Gemini leaves the message out when its thought takes all the tokens.
        whole = message or ending == "length" if "messages" in request else "text" in choice
        text, thought_apart = _text_of(message.get("content") or choice.get("text") or "")
        if not whole or not isinstance(text, str) or ending in ("error", "abort"):
            raise TypeError
        tokens = int(tokens or math.ceil(len(prompt_of(request) + text) / CHARACTERS_A_TOKEN))
        top = _top(choice.get("logprobs") or {})
        first = max(top, key=top.__getitem__, default="")
        answer = without_thought(text)
        reasoned = bool(
            thought_apart
            or message.get("reasoning_content")
            or message.get("reasoning")
            or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            or answer != text
            or without_thought(first) != first
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it is not a completion") from error
    # Some servers hide a thought altogether, and only the empty reply shows it.
    hidden = not text
    if (ending == "length" and (reasoned or hidden)) or (reasoned and not answer.strip()):
        return Reply("", {}, tokens, UNFINISHED_THOUGHT)
    # After a thought, the first token's log-probabilities are not the answer's.
    top = {} if reasoned else top
    failure = NO_LOG_PROBS if "logprobs" in request and answer.strip() and not top else None
    # llama.cpp repeats the words that a reply was opened with.
    if request.get("continue_final_message"):
        answer = answer.removeprefix(request["messages"][-1]["content"])
    return Reply(answer.encode(errors="replace").decode(), top, tokens, failure)


def _text_of(content: Any) -> tuple[Any, bool]:
    """Return the answer, and whether a thought came with it. Mistral's reasoning models give a list of typed chunks."""
    if not isinstance(content, list):
        return content, False
    texts = (chunk["text"] for chunk in content if chunk["type"] in ("text", "output_text"))
    return "".join(texts), any(chunk["type"] in ("thinking", "reasoning") for chunk in content)


def _top(logprobs: Mapping[str, Any]) -> dict[str, float]:
    # llama.cpp uses the chat format on both routes.
    if logprobs.get("content"):
        pairs = [(each["token"], each["logprob"]) for each in logprobs["content"][0].get("top_logprobs") or []]
    else:
        pairs = list(((logprobs.get("top_logprobs") or [None])[0] or {}).items())
    top: dict[str, float] = {}
    for token, value in pairs:
        if value is not None and value > LOWEST_LOG_PROB:
            # Some servers list a token as the vocabulary spells it, with a mark for its space.
            token = re.sub("^[\u0120\u2581]", " ", token)
            top[token] = max(float(value), top.get(token, LOWEST_LOG_PROB))
    return top


def first_token_scores(reply: Reply, words: Sequence[str], is_chat: bool) -> list[float] | None:
    """Return the words' scores, or None if the first token does not tell the label."""
    # Some tokenizers start a chat reply with a space, which its label words lack.
    top = {token.lstrip(): value for token, value in reply.top.items() if is_chat} | reply.top
    scores = scores_from_log_probs(top, words)
    return None if scores is None or is_undecided(top, words, scores, is_chat) else scores


def scores_from_log_probs(top: Mapping[str, float], words: Sequence[str]) -> list[float] | None:
    """A word scores its own token, or else the longest listed token that starts it and no other word.

    A word with neither is less likely than all that are listed. None means that no word was found.
    """
    # With a SentencePiece model, vLLM can list every token without its leading space.
    if not any(token.startswith(" ") and token.strip() for token in top):
        words = [word.lstrip() for word in words]
    found = []
    for word in words:
        starts = (word[:end] for end in range(len(word), 0, -1) if len(word[:end].strip()) >= SHORTEST_START)
        own = (start for start in starts if sum(other.startswith(start) for other in words) == 1)
        found.append(next((top[token] for token in (word, *own) if token in top), None))
    if all(score is None for score in found):
        return None
    return [min(top.values()) - UNLISTED_PENALTY if score is None else score for score in found]


def is_undecided(top: Mapping[str, float], words: Sequence[str], scores: Sequence[float], is_chat: bool) -> bool:
    """The first token cannot tell the label if it starts several words, as 1 starts 10, or one that it did not score.

    The token that counts is the likeliest of those that start a word. A letter or two count only at the start of
    a chat reply, since a plain continuation often opens with a short word such as "a".
    """
    keys = {word_key(word) for word in words}
    for rank, token in enumerate(sorted(top, key=top.__getitem__, reverse=True)):
        start = word_key(token)
        endings = [key[len(start) :] for key in keys if start and key.startswith(start)]
        opens_reply = is_chat and rank == 0
        is_real_part = len(start) >= SHORTEST_START or not all(ending[:1].isalpha() for ending in endings)
        if endings and (is_real_part or opens_reply):
            return len(endings) > 1 or (rank == 0 and max(scores) < top[token])
        if opens_reply and not any(map(str.isalnum, token)):  # the label follows some Markdown or JSON
            return True
    return False


def scores_from_text(text: str, words: Sequence[str]) -> list[float] | None:
    """All spellings of the word that the reply names get the top score. None means that it names no word."""
    keys = {word: word_key(word) for word in words}
    said = named_label(text, keys)
    return None if said is None else [0.0 if keys[word] == said else UNSAID_SCORE for word in words]


def listed_state(top: Mapping[str, float]) -> np.ndarray:
    """Return a state: each token's lead over the least likely listed one, plus 1. An unlisted token has 0."""
    state = np.zeros(PLACES, np.float32)
    lowest = min(top.values(), default=0.0)
    for token, log_prob in top.items():
        state[_place(token)] = max(state[_place(token)], log_prob - lowest + 1)
    return state


def word_row(word: str) -> np.ndarray:
    """Return the weights that pick out a word, or any start of it that may be its first token."""
    row = np.zeros(PLACES, np.float32)
    word = word.strip()
    row[[_place(word[:end]) for end in range(min(SHORTEST_START, len(word)), len(word) + 1)]] = 1
    return row


def _place(token: str) -> int:
    return zlib.crc32(token.strip().encode(errors="replace")) % PLACES


class Entry(NamedTuple):
    """The scores or the text that were read from one reply, and the tokens that it cost."""

    answer: Any
    tokens: int


class Journal:
    """Every answer that a run has paid for, written down as it arrives, so that a resumed run asks for none again.

    The file is JSON Lines: a header, then `[key, answer, tokens]`. Without a path, nothing is kept.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        # A kill may have cut the last line short, so the next one starts on a line of its own.
        self._start = json.dumps({"format": JOURNAL_FORMAT}) + "\n"
        if path is not None and path.is_file():
            self._start = "\n"
            for line in path.read_bytes().splitlines():
                self._read(line)

    def add(self, key: str, entry: Entry) -> None:
        if self.path is None:
            return
        try:
            self.path.touch(0o600)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(self._start + json.dumps([key, *entry]) + "\n")
        except OSError as error:
            raise RunError(f"Could not write {self.path}: {error.strerror}. What was saved is intact.") from error
        self._start = ""
        self.entries[key] = entry

    def _read(self, line: bytes) -> None:
        try:
            content = json.loads(line)
        except ValueError:
            return
        match content:
            case {"format": int(version)} if version > JOURNAL_FORMAT:
                raise UserError(f"{self.path} has format {version}, from a newer promptopt. Upgrade to read it.")
            case [str(key), answer, int(tokens)]:
                self.entries[key] = Entry(answer, tokens)
