"""Proposing a small vocabulary, so that the policy starts among a hundred words rather than fifty thousand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.learners.losses import z_scores
from promptopt.policy.backbone import Backbone
from promptopt.policy.policy import Vocabulary
from promptopt.search.evaluator import Scorer
from promptopt.tasks.classification.question import Classification
from promptopt.tasks.interface import Task

SCREENING_SHARE = 0.25
COMMON_WORDS, BROAD_WORDS = 2000, 10_000
CONTEXT_TOKENS = 16


class Suggestions(NamedTuple):
    """Words to try, best first."""

    last: Sequence[str]
    anywhere: Sequence[str]


def by_suggestion(suggested: Suggestions, width: int) -> Vocabulary:
    """The guesses as they are, which cost no query."""
    return Vocabulary(_mix(*suggested)[: 2 * width])


@dataclass(frozen=True)
class Screening:
    """Trying single words by their reward under each of `tasks`, which needs nothing of the task LM but scores."""

    scorer: Scorer[Any]
    examples: Sequence[Example]
    tasks: Sequence[Task]

    def vocabulary(self, backbone: Backbone, length: int, width: int, suggested: Suggestions) -> Vocabulary:
        """The last word of a prompt matters most, so words are screened for that place first.

        The suggestions come first, then the neighbours of the best. Then words are screened in front of the winner.
        """
        count = int(SCREENING_SHARE * self.scorer.budget.nominal / len(self.examples) / 3)
        if count < 4:
            return by_suggestion(suggested, width)
        last = self._screen(_mix(*suggested)[:count], "", 1 / 3)
        fresh = [word for word in neighbours(list(last)[:8], backbone) if word not in last]
        front = last = self._screen([*last, *fresh[:count]], "", 2 / 3)
        if length > 1 and self.scorer.budget.fraction_paced() < SCREENING_SHARE:
            front = self._screen(_mix(list(last), suggested.anywhere)[:count], next(iter(last)), 1)
        words = _mix(list(last)[:width], list(front)[:width])
        priors = [torch.tensor([merits.get(word, 0.0) for word in words]) for merits in (front, last)]
        return Vocabulary(words, torch.stack([priors[0]] * (length - 1) + [priors[1]]))

    def _screen(self, words: list[str], after: str, until: float) -> dict[str, float]:
        """Words by merit, best first. It stops early at `until` of the screening's time or tokens."""
        scorer, budget = self.scorer, self.scorer.budget
        scores: list[np.ndarray] = []
        batch = 2 if budget.settings.tokens else 16 if budget.settings.minutes else 64
        for start in range(0, len(words), batch):
            prompts = [(word + after).strip() for word in words[start : start + batch]]
            if start and scorer.cost(prompts, self.examples) and budget.fraction_paced() > SCREENING_SHARE * until:
                break
            scores += scorer.scores(prompts, self.examples)
        rewards = torch.tensor([[task.reward(each, self.examples) for each in scores] for task in self.tasks])
        merits = z_scores(z_scores(rewards).sum(0))
        return {words[i]: merits[i].item() for i in merits.argsort(descending=True, stable=True)}


def for_labels(task: Classification, examples: Sequence[Example], backbone: Backbone) -> Suggestions:
    return Suggestions(_lead_ins(task, backbone), _openers(examples, backbone))


def for_outputs(examples: Sequence[Example], backbone: Backbone, random: torch.Generator) -> Suggestions:
    """Nothing tells which words will help, so the commonest and the likeliest take turns with a broad sample."""
    words = list(backbone.words)
    broad = [words[i] for i in torch.randperm(min(BROAD_WORDS, len(words)), generator=random)]
    return Suggestions(broad, _mix(words, _openers(examples, backbone)))


def _lead_ins(task: Classification, backbone: Backbone) -> list[str]:
    """Common words, by how well the policy LM thinks that the label words follow them."""
    words = list(backbone.words)[:COMMON_WORDS]
    firsts = [backbone.encode(" " + synonyms[0].strip())[0] for synonyms in task.words.values()]
    start = backbone.encode(".")
    fit = backbone.next_log_probs([[*start, backbone.words[word]] for word in words], firsts).mean(1)
    return [words[i] for i in fit.argsort(descending=True, stable=True)]


def _openers(examples: Sequence[Example], backbone: Backbone) -> list[str]:
    """All words, by how likely the policy LM thinks them after the examples' texts."""
    words, tokens = list(backbone.words), list(backbone.words.values())
    texts = [backbone.encode(" ".join(example.fields.values()) or ".") for example in examples]
    fit = torch.cat([backbone.next_log_probs([text[-CONTEXT_TOKENS:]], tokens) for text in texts]).mean(0)
    return [words[i] for i in fit.argsort(descending=True, stable=True)]


def neighbours(seeds: list[str], backbone: Backbone) -> list[str]:
    """Words near the seeds in the policy LM's embedding, the seeds taking turns."""
    words = list(backbone.words)
    rows = backbone.head[list(backbone.words.values())]
    rows = torch.nn.functional.normalize(rows - rows.mean(0))
    nearest = (rows[[words.index(seed) for seed in seeds]] @ rows.T).topk(min(256, len(words))).indices
    return _mix(*([words[i] for i in row] for row in nearest.tolist()))


def _mix(*rankings: Sequence[str]) -> list[str]:
    """Several rankings as one, taking turns."""
    places = sorted((place, which, word) for which, each in enumerate(rankings) for place, word in enumerate(each))
    return list(dict.fromkeys(word for _, _, word in places))


def likeliest(vocabulary: Vocabulary) -> str:
    """The prompt that takes the prior's best unused word at each position, from the last to the first."""
    assert vocabulary.prior is not None
    chosen: list[int] = []
    for ranking in vocabulary.prior.argsort(descending=True, stable=True).flip(0).tolist():
        chosen.insert(0, next((word for word in ranking if word not in chosen), ranking[0]))
    return "".join(vocabulary.pieces[word] for word in chosen).strip()
