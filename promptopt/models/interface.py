"""What a task LM is given, and what it gives back: text in, plain numbers out."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

Kind = Literal["masked", "causal"]
Precision = Literal["fp32", "tf32", "bf16"]


class Segment(NamedTuple):
    """A stretch of input. Only `template` may hold control tokens, and only `text` is ever cut."""

    role: Literal["template", "prompt", "text", "answer"]
    text: str = ""


Input = tuple[Segment, ...]


class TaskLM(Protocol):
    kind: Kind

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        """[inputs, words]: each word's mean log-probability at the answer, up to a constant for each input.

        Words are scored exactly as written, so the caller supplies any leading space.
        """

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        """[inputs, answer slots, words]: the log-probability of one-token words at every answer slot."""

    def whole_words(self) -> list[str]:
        """The words, each with its leading space, that are one token long."""
