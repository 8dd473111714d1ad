"""Finding the label that a written reply gives as its answer."""

import re
import unicodedata
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from promptopt.writing_systems import WORD_CHARACTER

Label = TypeVar("Label", bound=Hashable)

# A reply may have this many tokens before its label.
LEAD_TOKENS = 32
# The chat template may have opened a reply's thought, and the output limit may have cut it.
_THOUGHT = re.compile(
    r".*(?:</(?:\w+:)?(?:think|thinking|thought)>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)\s*"
    r"|\s*(?:<(?:\w+:)?(?:think|thinking|thought)>|\[THINK\]|<\|channel\|?>).*",
    re.DOTALL,
)
# An underscore is no part of a word, since Markdown uses it for emphasis.
_LETTER = rf"(?:(?!_){WORD_CHARACTER})"
_SEPARATOR = re.compile(r"(?<=\w)[\s_./-]+(?=\w)|(?<=[a-z])(?=[A-Z])")
_MARKUP = r"""[\s*_`"'\u201c\u201d\u2018\[\]()<>]*"""
_FILLERS = r"(?:(?:an?|the|really|be|about|related to|considered|label|category|class)\s+)*"
_NEGATION = (
    rf"(?:(?<!{_LETTER})(?:not|non|no|never|neither|nor|rather than|instead of)|n't)"
    rf"""(?:[ *_`"'-]+{_FILLERS}[*_`"']*)"""
)
_NEGATED = re.compile(rf"{_NEGATION}$", re.IGNORECASE)
# What stands between two entries of a list of labels.
_JOINER = re.compile(
    rf"{_MARKUP}(?:[,;/|]{_MARKUP}(?:or|and)?|or|and|vs\.?|\n *(?:[-*\u2022]|\d+[.)]) ){_MARKUP}", re.IGNORECASE
)
# What announces an answer, the surest first.
_CUES = [
    re.compile(rf"{cue}$", re.IGNORECASE)
    for cue in (
        rf"\b(?:answer|label|category|class|classification){_MARKUP}(?:is:?|would be|:|=){_MARKUP}{_FILLERS}{_MARKUP}",
        rf"(?:[:=]|\*\*|\b(?:this is|it is|it's|as|so)\s){_MARKUP}{_FILLERS}{_MARKUP}",
    )
]
# A cue or a negation lies within this many characters of its label.
_REACH = 60
_SCALE = re.compile(
    r"(?<![\w.-])[+-]?\d+(?:-| to |\u2013)[+-]?\d+(?!\w)|(?<=\d) ?/ ?\d+|\bout of \d+|\bbetween -?\d+ and -?\d+"
)
# The name of a code block's language, and a JSON key that is set to false.
_SYNTAX = re.compile(r"""```\w+(?=\s+[^\s`])|"[^"\n]*"\s*:(?=\s*(?:false|null))""")


class _Mention(NamedTuple):
    """A place in a reply at which a label word stands."""

    label: Any
    start: int
    end: int


def without_thought(reply: str) -> str:
    """What follows the reply's thought is its answer. Nothing follows a thought that never ends."""
    return reply[thought.end() :] if (thought := _THOUGHT.match(reply)) else reply


def word_key(word: str) -> str:
    """Words that differ only in their capitals and separators have the same key."""
    return " ".join(_SEPARATOR.split(_plain(word).strip())).casefold()


def named_label(reply: str, labels: Mapping[str, Label]) -> Label | None:
    """`labels` gives each word's label. The result is None if the reply answers with none of them.

    A word does not count where it is denied or is an entry of a list. Of the rest, one that opens the reply as a
    phrase of its own wins, then one that is announced as the answer, and then the first.
    """
    text = _plain(without_thought(reply)).strip()
    for word, label in labels.items():
        if _plain(word).strip() == text:
            return label
    text = _SYNTAX.sub(" ", text)
    mentions = _outside_lists(text, _affirmed(text, _mentions(text, labels)))
    return min(mentions, key=lambda mention: _rank(text, mention)).label if mentions else None


def _plain(text: str) -> str:
    """JSON's and Markdown's escapes are undone, and typographic signs become plain ones."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), text).replace("\\_", "_")
    return unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("\u2212", "-")


@lru_cache(maxsize=4096)
def _pattern(word: str) -> re.Pattern[str]:
    word = _plain(word).strip()
    if re.fullmatch(r"[+-]?\d+(\.\d+)?", word):
        number = re.escape(word) if word[0] == "-" else r"\+?" + re.escape(word.removeprefix("+"))
        return re.compile(rf"(?<!{_LETTER})(?<![+-])(?<!\d[.,]){number}(?:\.0+)?(?!{_LETTER}|[.,]\d|%)")
    if len(word) == 1:
        # The letters of "it's", "e.g." and "N/A" are no labels.
        return re.compile(rf"(?<!{_LETTER})(?<!\w['./]){re.escape(word)}(?!{_LETTER}|['./]\w)", re.IGNORECASE)
    first, *rest = _SEPARATOR.split(word)
    body = r"[ *_./-]*".join(map(re.escape, [first, *rest]))
    if rest and first.lower() in ("not", "non", "no"):
        body += f"|{_NEGATION}" + r"[ *_./-]*".join(map(re.escape, rest))
    # An ending such as "n't" follows a letter, and every other word starts where none does.
    return re.compile(rf"(?:(?<!{_LETTER})(?<!{_LETTER}_)|(?=n't))(?:{body})(?!_?{_LETTER})", re.IGNORECASE)


def _mentions(text: str, labels: Mapping[str, Hashable]) -> list[_Mention]:
    """They come in order. Of those that overlap, the first stays, then the longest, then the one spelled exactly."""
    found = [(match, word.strip(), label) for word, label in labels.items() for match in _pattern(word).finditer(text)]
    found.sort(key=lambda each: (each[0].start(), -each[0].end(), each[0][0] != each[1]))
    scales = [scale.span() for scale in _SCALE.finditer(text)]
    mentions: list[_Mention] = []
    for match, _, label in found:
        start, end = match.span()
        overlaps = mentions and start < mentions[-1].end
        is_in_scale = any(low <= start and end <= high and end - start < high - low for low, high in scales)
        if not (overlaps or is_in_scale or _is_grammar(text[:start], match[0], text[end:])):
            mentions.append(_Mention(label, start, end))
    return mentions


def _is_grammar(before: str, word: str, after: str) -> bool:
    """The words "a", "I" and "no" are often an article, a pronoun and a determiner, and then a word follows."""
    if not re.match(r""" +[*"']*(?!(?:is|and|or|because|since|fits|seems)\b)\w""", after):
        return False
    if re.search(r"\b(?:answer|label|category|class|option|grade) $", before[-_REACH:], re.IGNORECASE):
        return False
    opens_sentence = not re.search(r"[\w,] +$", before[-_REACH:])
    if word.lower() == "no":
        return not re.match(r" +(?:it|this|that|there|they|the|I)\b", after)
    return word in ("a", "I") or (word == "A" and opens_sentence)


def _affirmed(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """Denied words go, as both do in "not billing or delivery". So does a heading, as in "Answer: question"."""
    kept: list[_Mention] = []
    denied_until = None
    for mention in mentions:
        goes_on = denied_until and re.fullmatch(rf"{_MARKUP}or{_MARKUP}", text[denied_until : mention.start])
        if goes_on or _NEGATED.search(text, max(0, mention.start - _REACH), mention.start):
            denied_until = mention.end
            continue
        if kept and re.fullmatch(rf"{_MARKUP}:{_MARKUP}", text[kept[-1].end : mention.start]):
            kept.pop()
        kept.append(mention)
    return kept


def _outside_lists(text: str, mentions: list[_Mention]) -> list[_Mention]:
    """A reply that lists several labels has not chosen one. A label that comes again is past the end of the list."""
    runs: list[list[_Mention]] = []
    for mention in mentions:
        gap = text[runs[-1][-1].end : mention.start] if runs else ""
        has_own_line = "\n" in gap and gap.isspace() and not text[mention.end :].partition("\n")[0].strip()
        if (has_own_line or _JOINER.fullmatch(gap)) and mention.label not in {each.label for each in runs[-1]}:
            runs[-1].append(mention)
        else:
            runs.append([mention])
    return [run[0] for run in runs if len(run) == 1]


def _rank(text: str, mention: _Mention) -> int:
    """The lowest wins."""
    opens = re.fullmatch(_MARKUP, text[: mention.start])
    if opens and re.match(r"""[*_`"')\]]* *(?:[.,;!(\n-]|$)""", text[mention.end :]):
        return -1
    reach = max(0, mention.start - _REACH)
    ranks = [rank for rank, cue in enumerate(_CUES) if cue.search(text, reach, mention.start)]
    return min(ranks, default=len(_CUES) - bool(opens))
