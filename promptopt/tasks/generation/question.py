"""Tasks whose reward comes from generated text, or from the prompt alone: style, generate and custom."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import Decoding, Request, TaskLM
from promptopt.prompts.template import Template
from promptopt.tasks.interface import Pair, fill_in

# The draw of evaluations and predictions, which therefore agree.
IN_USE = "use"


class Reward(Protocol):
    def __call__(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> np.ndarray:
        """One reward for each pair and its output."""

    def measure(self, pairs: Sequence[Pair], outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """Each metric of each output, the headline first."""

    def about(self) -> dict[str, str | float]:
        """What a reader of those metrics should know of how they were judged."""


@runtime_checkable
class Chooser(Protocol):
    """A reward that needs nothing but the input, so that it can pick the best of several outputs in use."""

    def best(self, examples: Sequence[Example], groups: Sequence[Sequence[str]]) -> list[tuple[str, float]]:
        """Each group's best output, and its reward."""


@dataclass(frozen=True)
class Writer:
    lm: TaskLM
    template: Template
    decoding: Decoding
    lowercase: bool
    seed: int

    def write(self, pairs: Sequence[Pair], count: int, draw: str) -> list[list[str]]:
        requests = [Request(fill_in(self.template, p, each), count, self._seed(each, draw)) for p, each in pairs]
        found = self.lm.generate(requests, self.decoding)
        return [[text.lower() for text in samples] for samples in found] if self.lowercase else found

    def _seed(self, example: Example, draw: str) -> int:
        """All prompts meet an input with the same random numbers, so that luck affects their comparison less."""
        key = json.dumps([self.seed, draw, [example.fields[slot] for slot in self.template.slots]])
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Generation:
    """The one path of training, `eval` and `predict`. A custom reward may have no writer."""

    writer: Writer | None
    judge: Reward
    samples: int = 1
    groups: int = 1
    draw: str = "search"

    @property
    def random(self) -> bool:
        return self.writer is not None and self.writer.decoding.top_k > 1

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, groups]: the reward that a use can expect from each group of samples."""
        groups, size = (self.groups, self.samples) if self.random else (1, 1)
        found = self._write(pairs, groups * size, self.draw)
        if not isinstance(self.judge, Chooser):
            return self._rate(pairs, found).reshape(len(pairs), groups, size).mean(-1)
        grouped = [samples[start : start + size] for samples in found for start in range(0, len(samples), size)]
        best = self.judge.best([example for _, example in pairs for _ in range(groups)], grouped)
        return np.array([reward for _, reward in best]).reshape(len(pairs), groups)

    def reward(self, scores: np.ndarray, examples: Sequence[Example]) -> float:
        return float(scores.mean())

    def outputs(self, pairs: Sequence[Pair]) -> list[str]:
        """What the user gets: for each pair the best of `samples`, where the reward can choose."""
        if not (self.random and self.samples > 1 and isinstance(self.judge, Chooser)):
            return [text for (text,) in self._write(pairs, 1, IN_USE)]
        best = self.judge.best([example for _, example in pairs], self._write(pairs, self.samples, IN_USE))
        return [text for text, _ in best]

    def _write(self, pairs: Sequence[Pair], count: int, draw: str) -> list[list[str]]:
        return self.writer.write(pairs, count, draw) if self.writer else [[""] for _ in pairs]

    def _rate(self, pairs: Sequence[Pair], found: Sequence[Sequence[str]]) -> np.ndarray:
        """[pairs, samples]. A pair's duplicate outputs are judged once."""
        distinct = list(dict.fromkeys((index, text) for index, samples in enumerate(found) for text in samples))
        rewards = self.judge([pairs[index] for index, _ in distinct], [text for _, text in distinct])
        known = dict(zip(distinct, rewards.tolist(), strict=True))
        return np.array([[known[index, text] for text in samples] for index, samples in enumerate(found)])
