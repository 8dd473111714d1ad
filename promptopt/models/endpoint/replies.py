"""Reading a server's reply, and finding the label words in it."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# For a server that reports no usage.
CHARACTERS_A_TOKEN = 4
# A listed token stands for a longer word only if it has this many of its letters.
SHORTEST_START = 3
UNLISTED_PENALTY = 1.0
UNSAID_SCORE = -10.0
LOWEST_LOG_PROB = -100.0


class Reply(NamedTuple):
    text: str
    # The likeliest first tokens and their log-probabilities, where the server gave them.
    top: dict[str, float]
    tokens: int


def parse_reply(content: bytes, request: Mapping[str, Any]) -> Reply:
    """Raises ValueError for anything but a whole completion."""
    try:
        reply = json.loads(content)
        choice = reply["choices"][0]
        text = (choice["message"].get("content") if "messages" in request else choice["text"]) or ""
        if not isinstance(text, str) or choice.get("finish_reason") in ("error", "abort"):
            raise TypeError
        usage = reply.get("usage") or {}
        tokens = usage.get("total_tokens") or usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0)
        asked = request["messages"][0]["content"] if "messages" in request else request["prompt"]
        estimate = math.ceil(len(asked + text) / CHARACTERS_A_TOKEN)
        return Reply(
            text.encode(errors="replace").decode(), _top(choice.get("logprobs") or {}), int(tokens or estimate)
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("it is not a completion") from error


def _top(logprobs: Mapping[str, Any]) -> dict[str, float]:
    # llama.cpp uses the chat format on both routes.
    if logprobs.get("content"):
        pairs = [(each["token"], each["logprob"]) for each in logprobs["content"][0].get("top_logprobs") or []]
    else:
        pairs = list(((logprobs.get("top_logprobs") or [None])[0] or {}).items())
    top: dict[str, float] = {}
    for token, value in pairs:
        if value is not None and value > LOWEST_LOG_PROB:
            top[token] = max(float(value), top.get(token, LOWEST_LOG_PROB))
    return top


def scores_from_log_probs(top: Mapping[str, float], words: Sequence[str]) -> list[float] | None:
    """A word scores its own token, or else the longest listed token that starts it and no other word.

    A word with neither is less likely than all that are listed. None means that no word was found.
    """
    found = []
    for word in words:
        starts = (word[:end] for end in range(len(word), 0, -1) if len(word[:end].strip()) >= SHORTEST_START)
        own = (start for start in starts if sum(other.startswith(start) for other in words) == 1)
        found.append(next((top[token] for token in (word, *own) if token in top), None))
    if all(score is None for score in found):
        return None
    return [min(top.values()) - UNLISTED_PENALTY if score is None else score for score in found]


def scores_from_text(text: str, words: Sequence[str]) -> list[float] | None:
    """The word that the text says first wins, in any case, and the longer of two that start together."""
    places = {}
    for word in words:
        if said := re.search(rf"(?<!\w){re.escape(word.strip())}(?!\w)", text, re.IGNORECASE):
            places[word] = (said.start(), -said.end())
    if not places:
        return None
    return [0.0 if places.get(word) == min(places.values()) else UNSAID_SCORE for word in words]
