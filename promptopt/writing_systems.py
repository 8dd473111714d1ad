"""What counts as a word in scripts other than the Latin one."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana and Han.
_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_UNSPACED = re.compile(f"[{_RANGES}]")
# A character that would make a longer word of its neighbour. In those scripts, and with Korean's particles, none does.
WORD_CHARACTER = rf"[^\W{_RANGES}\uac00-\ud7af]"


def is_unspaced(text: str) -> bool:
    """Return whether a text begins in a script that is written without spaces."""
    return bool(_UNSPACED.match(text))


def is_letters(text: str) -> bool:
    """Unlike `str.isalpha`, this takes the vowel signs of Indic scripts and of Thai."""
    return text.isalpha() or (bool(text) and all(unicodedata.category(char)[0] in "LM" for char in text))
