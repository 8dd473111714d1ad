"""A prompt is made of whole and inoffensive words, under the user's own rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from promptopt.errors import UserError
from promptopt.settings import PromptSettings
from promptopt.writing_systems import is_letters, is_unspaced

if TYPE_CHECKING:
    from torch import Tensor

# This list is English only, and is a floor rather than a guarantee. Stems match anywhere; the rest match whole words.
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
    """Say whether a token's text is a space followed by letters, and inoffensive. It may be only the start of a word.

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
    """Say whether a tokenizer needs far more tokens for a byte of these texts' words than for a byte of English."""
    pieces = (piece for text in texts for piece in text[:400].split() if not re.search(r"[@#/_\d]", piece[:40]))
    words = " ".join(filter(None, ("".join(filter(is_letters, piece)) for piece in pieces))).lower()
    english = token_count(_ENGLISH) / len(_ENGLISH)
    return len(words) > 100 and token_count(words) / len(words.encode()) > SHREDDED * english


@cache
def _fragments() -> frozenset[str]:
    lines = files(__package__).joinpath("fragments.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


# The log-prior of a token at a position where it does not belong.
OUT_OF_PLACE = -30.0


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary has the tokens that a prompt may use, and says how promising each is at each position."""

    pieces: Sequence[str]
    prior: Tensor | None = None  # [positions, pieces], unnormalised log-probabilities

    def spell(self, choices: Sequence[int], wording: Wording) -> str:
        text = "".join(self.pieces[choice] for choice in choices)
        return wording.enforce(text.strip() if wording.settings.strip else text)

    def likeliest(self) -> str:
        """Return the prompt that takes the prior's best unused word at each position, from the last to the first."""
        assert self.prior is not None
        chosen: list[int] = []
        for ranking in self.prior.argsort(descending=True, stable=True).flip(0).tolist():
            chosen.insert(0, next((word for word in ranking if word not in chosen), ranking[0]))
        return "".join(self.pieces[word] for word in chosen).strip()


class Wording:
    """These are the words that a prompt must and must not hold. They match as whole words, in any case."""

    def __init__(self, settings: PromptSettings) -> None:
        self.settings = settings
        self.required = [word.strip() for word in settings.required or []]
        self._banned = _any_of(settings.banned or [])

    def check(self) -> None:
        if clash := self._banned.search(" ".join(self.required)):
            raise UserError(f"{clash[0]!r} is in prompt.required, but prompt.banned forbids it.")
        init = self.settings.init
        lines = (init or "").split() if self.settings.is_instruction else [init or ""]
        if not all(text.isprintable() for text in [*lines, *self.required]):
            raise UserError("prompt.init and prompt.required must be printable text, with no tabs or line breaks.")
        if init is not None and self.enforce(init) != init:
            raise UserError(
                f"prompt.init is {init!r}, which has a word of prompt.banned or lacks one of prompt.required. "
                f"{self.enforce(init)!r} would do."
            )

    def bans(self, text: str) -> bool:
        return self._banned.search(text) is not None

    def enforce(self, prompt: str) -> str:
        """Banned tokens are never sampled, but several may still spell a banned word or phrase, which then goes.

        A required word that the policy did not write goes in front.
        """
        while self.bans(prompt):
            prompt = " ".join(self._banned.sub("", prompt).split())
        missing = [word for word in self.required if not _any_of([word]).search(prompt)]
        if not missing:
            return prompt
        completed = " ".join([*missing, *prompt.split()])
        return " ".join(self.required) if self.bans(completed) else completed


def _any_of(phrases: Sequence[str]) -> re.Pattern[str]:
    patterns = [r"\s+".join(map(re.escape, phrase.split())) for phrase in phrases]
    return re.compile(rf"(?<!\w)(?:{'|'.join(patterns) or '(?!)'})(?!\w)", re.IGNORECASE)
