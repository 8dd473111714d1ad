"""Which tokens count as words that a user would be glad to find in a prompt."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files

from promptopt.writing_systems import is_letters, is_unspaced

# English only, and a floor rather than a guarantee. Stems match anywhere; the rest match whole words.
_OFFENSIVE = re.compile(
    r"fuck|shit|bitch|cunt|nigg|fagg|whore|slut|porn|masturb|asshole|bastard|retard|dildo|pedoph|paedoph"
    r"|^(god)?damn|^piss|^crap|^rap(e|es|ed|ing|ist|ists)$|^douche|^wank|^molest|^incest|^orgasm|^ejac"
    r"|^clitor|^erotic|^genital|^nipple|^prostitut|^stupid|^testic|^vagin"
    r"|^(ass|asses|arse|dicks?|cocks?|pussy|tits?|boobs?|fags?|cum|anal|anus|penis|semen|hell|wtf|bondage|erection"
    r"|horny|scum|nig|freaking|bloody|negro(es)?|nazis?|hitler|idiots?|idiotic|morons?|sucks?|sex|sexy|nude|xxx)$"
)

_ENGLISH = "yesterday we walked along the harbour and it was a bit windy so nobody wanted to stay outdoors for lunch"
SHREDDED = 1.55


def is_plain_word(piece: str) -> bool:
    """Whether a token's text is a space followed by letters, and inoffensive. It may be only the start of a word.

    In a script without spaces, it needs no space.
    """
    word = piece[1:]
    if is_unspaced(piece):
        return is_letters(piece)
    if piece[:1] != " " or not is_letters(word) or (len(word) == 1 and word not in "aAI"):
        return False
    return not _OFFENSIVE.search(word.lower())


def is_whole_word(piece: str) -> bool:
    """Of GPT-2's tokens, this also leaves out those that are in no dictionary, such as ` consequ`."""
    return is_plain_word(piece) and piece[1:] not in _fragments()


def is_shredded(texts: Sequence[str], token_count: Callable[[str], int]) -> bool:
    """Whether a tokenizer needs far more tokens for a byte of these texts' words than for a byte of English."""
    pieces = (piece for text in texts for piece in text[:400].split() if not re.search(r"[@#/_\d]", piece[:40]))
    words = " ".join(filter(None, ("".join(filter(is_letters, piece)) for piece in pieces))).lower()
    english = token_count(_ENGLISH) / len(_ENGLISH)
    return len(words) > 100 and token_count(words) / len(words.encode()) > SHREDDED * english


@cache
def _fragments() -> frozenset[str]:
    lines = files(__package__).joinpath("fragments.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())
