"""Which tokens count as words that a user would be glad to find in a prompt."""

import re

# English only, and a floor rather than a guarantee. Stems match anywhere; the rest match whole words.
_OFFENSIVE = re.compile(
    r"fuck|shit|bitch|cunt|nigg|fagg|whore|slut|porn|masturb|asshole|bastard|retard|dildo|pedoph|paedoph"
    r"|^(god)?damn|^piss|^crap|^rap(e|es|ed|ing|ist|ists)$|^douche|^wank|^molest|^incest|^orgasm|^ejac"
    r"|^(ass|asses|arse|dicks?|cocks?|pussy|tits?|boobs?|fags?|cum|anal|anus|penis|vagina|semen|hell|wtf"
    r"|freaking|bloody|negro(es)?|nazis?|hitler|idiots?|idiotic|morons?|sucks?|sex|sexy|nude|xxx)$"
)


def is_plain_word(piece: str) -> bool:
    """Whether a token's text is a space followed by an inoffensive word."""
    word = piece[1:]
    if piece[:1] != " " or not word.isalpha() or (len(word) == 1 and word not in "aAI"):
        return False
    return not _OFFENSIVE.search(word.lower())
