"""Proposing a vocabulary by improving one prompt a word at a time, under a score that is cheap and free of noise."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, islice

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.prompts.prompt import Prompt, Template
from promptopt.prompts.words import OUT_OF_PLACE, Vocabulary
from promptopt.search.evaluator import Evaluator, Objective
from promptopt.search.propose.screening import SCREENING_FRACTION
from promptopt.search.propose.shortlist import BROAD_WORDS, Shortlist

# A round tries words that did well before, their neighbours and new ones on a few examples, and the best on more.
PROVEN = 8
NEAR = 16
NEW = 32
FINALISTS = 6
FEW = 2
MORE = 6
ROUND_QUERIES = (PROVEN + NEAR + NEW) * FEW + (FINALISTS + 1) * MORE
# In the prior, the probability of the word that holds a position at the end.
WINNER_PROBABILITY = 0.6
MILESTONES = 6


@dataclass
class Climb:
    """Hill climbing. Each round picks a better word for one position of the prompt, and keeps the runners-up."""

    evaluator: Evaluator
    objective: Objective
    template: Template
    rows: Sequence[Example]
    shortlist: Shortlist
    random: random.Random
    # For each position, its finalists, the latest and best first. The first is the prompt's word there.
    finalists: list[list[str]] = field(init=False)
    path: list[str] = field(default_factory=list)
    _tried: set[tuple[int, str]] = field(default_factory=set)
    _proven: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.finalists = [[] for _ in range(self.shortlist.prompt.length)]

    def run(self, queries: float) -> None:
        """Rounds go from the last position to the first, and around again. Every position gets one."""
        budget = self.evaluator.budget
        length = len(self.finalists)
        end = budget.queries + queries
        for number in count():
            spent = budget.queries + ROUND_QUERIES > end or budget.fraction_paced() > SCREENING_FRACTION
            if (number >= length and spent) or not self._round((-1 - number) % length):
                return

    def vocabulary(self, width: int) -> Vocabulary:
        kept = [each[:width] for each in self.finalists]
        words = list(dict.fromkeys(word for each in kept for word in each))
        probs = torch.zeros(len(kept), len(words))
        for position, own in enumerate(kept):
            probs[position, [words.index(word) for word in own]] = (1 - WINNER_PROBABILITY) / len(own)
            probs[position, words.index(own[0])] += WINNER_PROBABILITY
        return Vocabulary(words, probs.log().clamp(min=OUT_OF_PLACE))

    def milestones(self) -> list[str]:
        """Prompts from along the way, the last first. The true reward may peak before the likelihood does."""
        path = list(dict.fromkeys(reversed(self.path)))
        return path[:: -(-len(path) // MILESTONES)] if path else []

    def _round(self, position: int) -> bool:
        current = self.finalists[position][:1]
        common = list(islice(self.shortlist.words, BROAD_WORDS))
        near = self.shortlist.neighbours([*current, *self._proven[:5]]) if self._proven else []
        words: list[str] = []
        for source, size in ((self._proven, PROVEN), (near, NEAR), (self.random.sample(common, len(common)), NEW)):
            words += islice((w for w in source if (position, w) not in self._tried and w not in words), size)
        if not words:
            return False
        self._tried |= {(position, word) for word in words}
        # New examples in each round keep the prompt from fitting a few.
        examples = self.random.sample(self.rows, min(FEW + MORE, len(self.rows)))
        words = current + self._ranked(position, words, examples[:FEW])[:FINALISTS]
        words = self._ranked(position, words, examples[-MORE:])
        self.finalists[position] = list(dict.fromkeys([*words, *self.finalists[position]]))
        self._proven = list(dict.fromkeys([*words[:3], *self._proven]))
        if all(self.finalists):
            self.path.append(self._prompt(position, words[0]))
        return True

    def _ranked(self, position: int, words: Sequence[str], examples: Sequence[Example]) -> list[str]:
        prompts = [Prompt(self._prompt(position, word), self.template) for word in words]
        scores = self.evaluator.rewards(self.objective, prompts, examples)
        return [words[i] for i in np.argsort(-scores, kind="stable")]

    def _prompt(self, position: int, word: str) -> str:
        return "".join(word if at == position else "".join(own[:1]) for at, own in enumerate(self.finalists)).strip()
