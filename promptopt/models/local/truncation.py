"""Counting the texts that a local model reads only in part."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from promptopt.models.encoding import Encoder
from promptopt.models.interface import Decoding, Input, Precision, Request, TaskLM, Usage

# The most tokens that a segment gains in a whole input, from special tokens and from joining its neighbours.
SEGMENT_SLACK = 8
MAX_REMEMBERED = 100_000


class CutCounter:
    """It notes in `usage` which texts are cut."""

    def __init__(self, encoder: Encoder, max_length: int, usage: Usage) -> None:
        self.encoder, self.max_length, self.usage = encoder, max_length, usage
        # Token counts are kept by hash, so that long texts do not stay in memory.
        self._counts: dict[int, int] = {}
        self._room = max_length - sum(map(self._count, encoder.chat or ()))

    def note(self, inputs: Sequence[Input]) -> None:
        """Texts and prompts recur, so their own lengths clear most inputs without tokenizing them again."""
        for segments in inputs:
            texts = [hash(text) for role, text in segments if role == "text"]
            if self.usage.cut.issuperset(texts):
                continue
            if sum(self._count(text) + SEGMENT_SLACK for _, text in segments) > self._room:
                (row,) = self.encoder.encode([segments], self.max_length)
                self.usage.cut.update(compress(texts, row.cut))

    def note_whole(self, inputs: Sequence[Input]) -> None:
        """The same for a model that has no token for the answer."""
        self.note([tuple(each for each in segments if each.role != "answer") for segments in inputs])

    def _count(self, text: str) -> int:
        if (key := hash(text)) not in self._counts:
            if len(self._counts) > MAX_REMEMBERED:
                self._counts.clear()
            self._counts[key] = self.encoder.count(text, self.max_length)
        return self._counts[key]


class TruncationCounter(CutCounter):
    """A task LM that counts. It wraps the cache and the workers, so that it sees every input."""

    def __init__(self, lm: TaskLM, encoder: Encoder, max_length: int, usage: Usage) -> None:
        self.lm = lm
        super().__init__(encoder, max_length, usage)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lm, name)

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision = "fp32") -> np.ndarray:
        self.note(inputs)
        return self.lm.score(inputs, words, precision)

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        self.note(inputs)
        return self.lm.fill(inputs, words)

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        self.note([request.input for request in requests])
        return self.lm.generate(requests, decoding)
