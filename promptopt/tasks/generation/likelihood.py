"""A stand-in reward for proposing words: how likely the task LM finds a wanted output. It needs no sampling."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.tasks.generation.question import Writer
from promptopt.tasks.interface import Pair, fill_in


@dataclass(frozen=True)
class Likelihood:
    """Each example's `reference` is the exact string to score."""

    writer: Writer

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        places, scores = defaultdict(list), np.empty((len(pairs), 1))
        for index, (_, example) in enumerate(pairs):
            places[example.reference].append(index)
        for target, rows in places.items():
            inputs = [fill_in(self.writer.template, *pairs[row]) for row in rows]
            scores[rows] = self.writer.lm.score(inputs, [target], "fp32")
        if not np.isfinite(scores).all():
            raise RunError("The task LM gave a NaN or infinite score. Check the model's weights.")
        return scores

    def reward(self, scores: np.ndarray, examples: Sequence[Example]) -> float:
        return float(scores.mean())
