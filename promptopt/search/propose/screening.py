"""Choosing a vocabulary by trying single words as prompts, which works with any task LM and any reward."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.learners import z_scores
from promptopt.prompts.prompt import Prompt, Template
from promptopt.prompts.words import Vocabulary
from promptopt.search.budget import FRACTIONS
from promptopt.search.evaluator import Evaluator, Question, Reward, grid
from promptopt.search.propose.shortlist import Shortlist, Suggestions, interleaved

SCREENING_FRACTION = FRACTIONS["screening"]


@dataclass(frozen=True)
class Screening:
    """A trial of single words on a few rows. A word's score is the sum of its z-scores under each of `rewards`."""

    evaluator: Evaluator
    question: Question
    rewards: Sequence[Reward]
    template: Template
    rows: Sequence[Example]

    def vocabulary(self, shortlist: Shortlist, width: int, suggested: Suggestions) -> Vocabulary:
        """The last word of a prompt matters most, so words are screened for that place first.

        The suggestions come first, then the neighbours of the best. Then words are screened in front of the winner.
        """
        budget = self.evaluator.budget
        length = shortlist.prompt.length
        count = budget.queries_for("screening") // (3 * len(self.rows))
        if count < 4:
            return suggested.vocabulary(width)
        last = self._screen(interleaved(*suggested)[:count], "", 1 / 3)
        fresh = [word for word in shortlist.neighbours(list(last)[:8]) if word not in last]
        front = last = self._screen([*last, *fresh[:count]], "", 2 / 3)
        if length > 1 and budget.fraction_paced() < SCREENING_FRACTION:
            front = self._screen(interleaved(list(last), suggested.anywhere)[:count], next(iter(last)), 1)
        words = interleaved(list(last)[:width], list(front)[:width])
        priors = [torch.tensor([scores.get(word, 0.0) for word in words]) for scores in (front, last)]
        return Vocabulary(words, torch.stack([priors[0]] * (length - 1) + [priors[1]]))

    def _screen(self, words: list[str], after: str, until: float) -> dict[str, float]:
        """Words with their scores, best first. It stops early at `until` of the screening's time or tokens."""
        evaluator = self.evaluator
        budget = self.evaluator.budget
        replies: list[np.ndarray] = []
        batch = 2 if budget.settings.tokens else 16 if budget.settings.minutes else 64
        for start in range(0, len(words), batch):
            prompts = [Prompt((word + after).strip(), self.template) for word in words[start : start + batch]]
            late = budget.fraction_paced() > SCREENING_FRACTION * until
            if start and late and evaluator.cost(self.question, grid(prompts, self.rows)):
                break
            replies += evaluator.replies(self.question, prompts, self.rows)
        rewards = torch.tensor([[reward(each, self.rows) for each in replies] for reward in self.rewards])
        scores = z_scores(z_scores(rewards).sum(0))
        return {words[i]: scores[i].item() for i in scores.argsort(descending=True, stable=True)}
