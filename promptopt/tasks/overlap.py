"""The rewards of `task=generate` say how much an output shares with its reference, from 0 to 100."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import regex
from sacrebleu import sentence_chrf

from promptopt.prompts.prompt import Pair
from promptopt.tasks.generator import Judge

_ARTICLES = ("a", "an", "the")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def _words(text: str) -> list[str]:
    """This drops case, punctuation and markup, but keeps a number's sign and inner marks: -3.5 is not 35."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    plain = regex.sub(r"[\p{Pd}\u2212]", "-", plain)
    plain = regex.sub(r"\\(boxed|text)\b|[`$~]|(?![-./:])\p{P}", "", plain)
    plain = regex.sub(r"-(\p{Sc})", r"\1-", plain)
    plain = regex.sub(r"((?<!\p{Cased})-(?=\.?\d)|(?<![\p{L}.])\.(?=\d)|(?<=\d)[/:](?=\d))|[-./:]", r"\1", plain)
    return _WORD.findall(plain) or text.split()


def _answer(text: str) -> list[str]:
    """As in SQuAD, an answer has no case, punctuation or articles. An answer such as `A` is kept."""
    words = _words(text)
    return [word for word in words if word not in _ARTICLES] or words


def exact_match(output: str, reference: str) -> float:
    return 100.0 * (_answer(output) == _answer(reference))


def token_f1(output: str, reference: str) -> float:
    said = _answer(output)
    wanted = _answer(reference)
    return _f1((Counter(said) & Counter(wanted)).total(), said, wanted)


def chrf(output: str, reference: str) -> float:
    return float(sentence_chrf(output, [reference]).score)


def rouge_l(output: str, reference: str) -> float:
    """This is the F1 of the longest common subsequence of words (Lin 2004)."""
    said = _words(output)
    wanted = _words(reference)
    longest = [0] * (len(wanted) + 1)
    for word in said:
        above = longest[:]
        for at, other in enumerate(wanted):
            longest[at + 1] = above[at] + 1 if word == other else max(longest[at], above[at + 1])
    return _f1(longest[-1], said, wanted)


def _f1(shared: int, said: Sequence[str], wanted: Sequence[str]) -> float:
    return 200 * shared / (len(said) + len(wanted)) if shared else 0.0


METRICS: dict[str, Callable[[str, str], float]] = {f.__name__: f for f in (exact_match, token_f1, chrf, rouge_l)}


@dataclass(frozen=True)
class OverlapJudge(Judge):
    """It rewards an output by one of the metrics above, and reports them all."""

    metric: str

    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        return _apply(self.metric, pairs, outputs)

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        return {name: _apply(name, pairs, outputs) for name in dict.fromkeys([self.metric, *METRICS])}


def _apply(name: str, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
    return np.array([METRICS[name](text, example.reference) for (_, example), text in zip(pairs, outputs, strict=True)])
