"""The one test of whether two rows are copies: the same text, or nearly the same text without a different answer."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
import regex
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from promptopt.data.examples import Example

TextKey = tuple[str, ...]
Link = tuple[int, int]

# These are the most words in a greeting, in a signature, and in an ending that no punctuation sets off.
GREETING_WORDS = 3
SIGNATURE_WORDS = 6
ENDING_WORDS = 2
# Fewer shared words than this say too little, unless they are the whole of one text.
FEWEST_WORDS = 4
# In a text this long, one changed word makes no new text.
LONG_WORDS = 12
# Long texts are copies if they differ in at most this share of their runs of three words, and in at most this many.
CHANGED_SHARE = 0.3
CHANGED_TRIGRAMS = 10
# Words that more texts than this share are a form or a footer, and no sign of copying.
MOST_COPIES = 20
BLOCK_ROWS = 5000

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNSPACED_LETTER = regex.compile(rf"[{_UNSPACED}]\p{{M}}*")
_WORD_BY_ITSELF = regex.compile(rf"[^\sa-z](?<=[{_UNSPACED}\p{{S}}])\p{{M}}*")
_CLAUSE_END = regex.compile(r"\p{P}(?:(?!\w)|(?<!\w.))|\n")
_DIGIT = re.compile(r"\d")
_SERIAL_NUMBER = re.compile(r"#\d+|\b(?=\w*\d{3})\w+")
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")


def text_key(row: Example) -> TextKey:
    """Rows with equal keys have the same text but for case, spacing, Unicode form and a spreadsheet's apostrophe."""
    return tuple(" ".join(_plain(row.fields[slot]).split()) for slot in sorted(row.fields))


def copy_groups(rows: Sequence[Example]) -> list[int]:
    """Return a number for each row, which copies share. The numbers count from 0 in the order of the rows.

    Near copies must be near in every field. Where all of them have an answer, a different answer shows that the
    small change matters, and sets a row apart. Rows with the same text are copies whatever their answers.
    """
    slots = sorted({slot for row in rows for slot in row.fields})
    columns = [_text_groups([row.fields.get(slot, "") for row in rows]) for slot in slots]
    families = [tuple(column[index] for column in columns) for index in range(len(rows))]
    answers = [row.label or row.reference for row in rows]
    unanswered = {family for family, answer in zip(families, answers, strict=True) if not answer}
    near = [(family, "" if family in unanswered else answer) for family, answer in zip(families, answers, strict=True)]
    return _components(len(rows), [*_equal(near), *_equal(map(text_key, rows))])


def are_copies(rows: Sequence[Example], others: Sequence[Example]) -> list[bool]:
    """Say of each row whether it is a copy of one of the others."""
    if not (rows and others):
        return [False] * len(rows)
    groups = copy_groups([*rows, *others])
    taken = set(groups[len(rows) :])
    return [group in taken for group in groups[: len(rows)]]


def unseen(rows: Sequence[Example], seen: Sequence[Example]) -> list[Example]:
    """Return the rows that are no copy of a row in `seen`."""
    return [row for row, is_copy in zip(rows, are_copies(rows, seen), strict=True) if not is_copy]


def one_of_each(rows: Sequence[Example], seen: Sequence[Example] = ()) -> list[Example]:
    """Return the first row of each group of copies, unless the group has a row in `seen`."""
    groups = copy_groups([*rows, *seen]) if rows else []
    taken = set(groups[len(rows) :])
    firsts: dict[int, Example] = {}
    for row, group in zip(rows, groups, strict=False):
        firsts.setdefault(group, row)
    return [row for group, row in firsts.items() if group not in taken]


@dataclass(frozen=True, slots=True)
class _Outline:
    """A text's words, with a space between them. In a script without spaces, each letter stands by itself."""

    words: str
    breaks: tuple[int, ...]  # how many words come before each mark of punctuation
    length: float  # in words, of which such a letter is half


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold().lstrip().removeprefix("'")


def _outline(text: str) -> _Outline:
    spaced = _WORD_BY_ITSELF.sub(r" \g<0> ", _plain(text))
    masked, serial_numbers = _SERIAL_NUMBER.subn("0", spaced) if _DIGIT.search(spaced) else (spaced, 0)
    halves = 0 if text.isascii() else len(_UNSPACED_LETTER.findall(spaced)) / 2
    # In a very short text, a number is what the text is about.
    if len(masked.split()) - halves - serial_numbers < FEWEST_WORDS:
        masked = spaced
    clauses = [clause.split() for clause in _CLAUSE_END.split(masked)]
    words = [word for clause in clauses for word in clause] or spaced.split()
    return _Outline(" ".join(words), tuple(accumulate(map(len, clauses))), len(words) - halves)


def _text_groups(texts: Sequence[str]) -> list[int]:
    outlines = {text: _outline(text) for text in dict.fromkeys(texts)}
    distinct = list({outline.words: outline for outline in outlines.values()}.values())
    places = {outline.words: place for place, outline in enumerate(distinct)}
    # Among few texts, a form shows in fewer of them.
    most_copies = min(MOST_COPIES, max(len(distinct) // 4, 4))
    links = [*_same_but_for_edges(outlines.values(), places, most_copies), *_mostly_the_same(distinct, most_copies)]
    groups = _components(len(distinct), links)
    return [groups[places[outlines[text].words]] for text in texts]


def _same_but_for_edges(outlines: Iterable[_Outline], places: dict[str, int], most_copies: int) -> Iterator[Link]:
    """Link the short texts that are the same without a greeting, a signature or a last word or two."""
    holders: dict[str, set[int]] = defaultdict(set)
    for outline in outlines:
        words = outline.words.split()
        count = len(words)
        if outline.length > 3 * LONG_WORDS:
            continue
        for cut in range(1, ENDING_WORDS + 1):
            if count > 2 * cut and (body := " ".join(words[:-cut])) in places:
                holders[body].add(places[outline.words])
        starts = {0, *(at for at in outline.breaks if at <= GREETING_WORDS)}
        ends = {count, *(at for at in outline.breaks if count - at <= SIGNATURE_WORDS)}
        for start, end in product(starts, ends):
            body = " ".join(words[start:end])
            share = (end - start) / max(count, 1)
            is_enough = share > 0.5 and share * outline.length >= FEWEST_WORDS
            if share < 1 and (is_enough or (body in places and (share >= 0.5 or end - start >= FEWEST_WORDS))):
                holders[body].add(places[outline.words])
    for body, found in holders.items():
        if len(found) <= most_copies:
            first = places.get(body, min(found))
            yield from ((first, place) for place in found if place != first)


def _mostly_the_same(outlines: Sequence[_Outline], most_copies: int) -> Iterator[Link]:
    """Link the long texts that share nearly all of their uncommon trigrams. Only texts that share one are compared."""
    trigrams = [_trigrams(outline) for outline in outlines]
    if not any(map(len, trigrams)):
        return
    owners = np.repeat(np.arange(len(outlines)), list(map(len, trigrams)))
    _, numbers, counts = np.unique(np.concatenate(trigrams), return_inverse=True, return_counts=True)
    is_uncommon = counts[numbers] <= most_copies
    sizes = np.bincount(owners[is_uncommon], minlength=len(outlines))
    is_shared = is_uncommon & (counts[numbers] > 1)
    entries = (np.ones(is_shared.sum(), np.int32), (owners[is_shared], numbers[is_shared]))
    held = sparse.csr_array(entries, shape=(len(outlines), len(counts)))  # [texts, trigrams]
    holders = held.T.tocsr()
    for start in range(0, len(outlines), BLOCK_ROWS):
        shared = (held[start : start + BLOCK_ROWS] @ holders).tocoo()
        first = shared.row + start
        larger = np.maximum(sizes[first], sizes[shared.col])
        allowed = np.minimum(CHANGED_SHARE * larger, CHANGED_TRIGRAMS)
        is_near = (first < shared.col) & (shared.data >= LONG_WORDS / 2) & (larger - shared.data <= allowed)
        yield from zip(first[is_near].tolist(), shared.col[is_near].tolist(), strict=True)


def _trigrams(outline: _Outline) -> np.ndarray:
    words = outline.words.split() if outline.length >= LONG_WORDS else []
    return np.fromiter(set(map(hash, zip(words, words[1:], words[2:], strict=False))), np.int64)


def _equal(keys: Iterable[object]) -> Iterator[Link]:
    firsts: dict[object, int] = {}
    return ((first, place) for place, key in enumerate(keys) if (first := firsts.setdefault(key, place)) != place)


def _components(count: int, links: Sequence[Link]) -> list[int]:
    ends = np.array(links, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(ends)), shape=(count, count))
    return list(connected_components(graph, directed=False)[1].tolist())
