"""The verbalizer: how the task LM's scores for words become scores for labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# For each label, in order, the exact strings that are scored.
LabelWords = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Verbalizer:
    """Each label's words, and the offsets that calibration adds to the labels' scores."""

    words: LabelWords
    offsets: dict[str, float] | None = None

    def adjust(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.offsets is None else scores + [self.offsets[label] for label in self.words]


def listed_words(words: LabelWords) -> dict[str, list[str]]:
    """The form in which label words are stored."""
    return {label: list(synonyms) for label, synonyms in words.items()}
