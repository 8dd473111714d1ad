"""Where a generated text ends, for local models and endpoints alike."""

import re
from functools import lru_cache

from promptopt.models.interface import Decoding

MAX_NEW_TOKENS = 1024
# A reply may have this many tokens before its label.
LEAD_TOKENS = 32

_TITLES = "mr|mrs|ms|dr|prof|st|jr|sr|mt|vs|etc|inc|ltd|approx|e\\.g|i\\.e|a\\.m|p\\.m|u\\.s|u\\.k"
# A full stop ends no sentence in a number, in an ellipsis, or after a title or an initial.
_MARK = re.compile(rf"(?P<false>\b(?i:{_TITLES})\.|\b[A-HJ-Z]\.|\.{{2,}})|[.!?]+['\")\u2019\u201d]*(?=\s)|\S(?=\s*\n)")
_INNER_QUOTE = re.compile(r'(?<!\S)"(?:[^"\s][^"]*"?|$)')


def token_limit(decoding: Decoding, text_tokens: int) -> int:
    return min(decoding.max_new_tokens or max(int(1.5 * text_tokens), text_tokens + 10), MAX_NEW_TOKENS)


def cut(raw: str, decoding: Decoding, source: str) -> tuple[str, bool]:
    """The part of an output to keep, and whether more tokens could no longer change it.

    With `first_sentence`, it is a rewrite of `source`: it keeps as many sentences, and loses any quotes around them.
    """
    text, stop = raw.lstrip(), decoding.stop
    searched = text = text.replace("\u201d", '"') if stop == '"' else text
    if decoding.first_sentence and stop in source:
        # The source holds the stop, so the rewrite may too. A quote ends it only if it closes no inner quote.
        searched = _INNER_QUOTE.sub(lambda inner: " " * len(inner[0]), text) if stop == '"' else ""
    end = searched.find(stop) if stop else -1
    text, done = text[:end] if end >= 0 else text, end >= 0
    if decoding.first_sentence:
        if len(ends := _sentence_ends(text)) >= (sentences := _sentence_count(source)):
            text, done = text[: ends[sentences - 1]], True
        if text.startswith('"') and '"' not in text.rstrip()[1:-1]:
            text = text.rstrip().strip('"')
    return text.strip(), done


@lru_cache(maxsize=64)  # it is asked again for every new token
def _sentence_count(text: str) -> int:
    return len(_sentence_ends(text.strip())) + 1


def _sentence_ends(text: str) -> list[int]:
    return [mark.end() for mark in _MARK.finditer(text) if not mark["false"]]
