"""What counts as a word in scripts other than the Latin one, and whether texts are in English."""

import re
import unicodedata
from collections.abc import Sequence

import chardet

# Thai, Lao, Myanmar, Khmer, kana and Han.
_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED = re.compile(f"[{_RANGES}]")
# A character that would make a longer word of its neighbour. In those scripts, and with Korean's particles, none does.
WORD_CHARACTER = rf"[^\W{_RANGES}\uac00-\ud7af]"
# In a script without spaces, each character counts as a word.
_WORD = re.compile(rf"{WORD_CHARACTER}+|\w")
_CODE = re.compile(r"[@#/_\d]")
SAMPLED_TEXTS = 200
READ_CHARACTERS = 400
# With fewer distinct words than this, the texts are too few or too much like codes to tell their language.
FEWEST_WORDS = 20
# Short English texts are now and then taken for another language, so this share of them is enough.
ENGLISH_SHARE = 0.8


def is_unspaced(text: str) -> bool:
    """Return whether a text begins in a script that is written without spaces."""
    return bool(_UNSPACED.match(text))


def is_letters(text: str) -> bool:
    """Unlike `str.isalpha`, this takes the vowel signs of Indic scripts and of Thai."""
    return text.isalpha() or (bool(text) and all(unicodedata.category(char)[0] in "LM" for char in text))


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
