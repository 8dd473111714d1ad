"""Whether a run's texts are in English."""

import re
from collections.abc import Sequence

import chardet

from promptopt.writing_systems import WORD_CHARACTER, is_unspaced

SAMPLED_TEXTS = 200
READ_CHARACTERS = 400
# With fewer distinct words than this, the texts are too few or too much like codes to tell their language.
FEWEST_WORDS = 20
# Short English texts are now and then taken for another language, so this share of them is enough.
ENGLISH_SHARE = 0.8
_CODE = re.compile(r"[@#/_\d]")
# In a script without spaces, each character counts as a word.
_WORD = re.compile(rf"{WORD_CHARACTER}+|\w")


def is_english(texts: Sequence[str]) -> bool:
    """Texts whose language cannot be told count as English."""
    sampled = texts[:: len(texts) // SAMPLED_TEXTS + 1]
    prose = list(filter(None, map(_without_codes, sampled)))
    joined = "\n".join(prose)
    if len(set(_WORD.findall(joined.lower()))) < FEWEST_WORDS:
        return True
    return _reads_as_english(joined) or sum(map(_reads_as_english, prose)) >= ENGLISH_SHARE * len(prose)


def _without_codes(text: str) -> str:
    """Numbers, addresses and identifiers belong to no language."""
    pieces = text[:READ_CHARACTERS].split()
    return " ".join(piece for piece in pieces if not _CODE.search(piece) or any(map(is_unspaced, piece)))


def _reads_as_english(text: str) -> bool:
    return chardet.detect(text.encode(errors="replace"))["language"] == "en"
