"""A problem whose reward comes from generated text, or from the user's function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.policy.policy import Vocabulary
from promptopt.search import proposal
from promptopt.search.budget import Budget
from promptopt.search.generation.evaluation import Measured, dev_rows, measure, produce
from promptopt.search.generation.likelihood import Likelihood
from promptopt.search.generation.per_input import ByAdaptor
from promptopt.search.problem import Problem
from promptopt.search.progress import Advance
from promptopt.search.sampling import generator
from promptopt.search.scorer import Scorer
from promptopt.search.state import Setup
from promptopt.tasks.generation import Generation

# Words are screened on this many examples. A whole rewritten sentence shows a word's worth sooner than an answer.
SCREENED_ON, SCREENED_ON_REWRITES = 8, 4
# The rewrites are the best for this many short inputs.
REWRITTEN = 24
# A rewrite's likelihood costs a small part of what sampling does, so it may have more of the queries.
REWRITE_SHARE = 0.5


@dataclass(frozen=True)
class GenerationProblem(Problem):
    task: Generation
    # The template's slots for the data.
    slots: Sequence[str]
    # The start of a wanted output, as the task LM can score it; or None if it cannot.
    scorable: Callable[[str], str | None]

    def scorer(self, setup: Setup, budget: Budget) -> Scorer[Generation]:
        return Scorer(self.task, [*self.splits.train, *self.splits.dev], budget)

    def selector(self, scorer: Scorer[Generation]) -> Scorer[Any]:
        """It takes fresh draws, so that a lucky sample cannot win."""
        task = replace(self.task, draw="selection")
        if self.prompt.mode == "per_input":
            return Scorer(ByAdaptor(task, self.slots), scorer.examples, scorer.budget)
        return Scorer(task, scorer.examples, scorer.budget) if task.random else scorer

    def step_rewards(self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example]) -> np.ndarray:
        return scores

    def merit(self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example]) -> float:
        return self.task.reward(scores, examples)

    def verdict(self, selector: Scorer[Any]) -> "OutputVerdict":
        return OutputVerdict(self, selector)

    def _settle(self, budget: Budget) -> Setup:
        return Setup()

    def _propose(self, scorer: Scorer[Any]) -> Vocabulary:
        """Words are screened by the likelihood of wanted outputs where that can be had, and else by the reward."""
        settings, writer, examples = self.settings, self.task.writer, self.train[:SCREENED_ON]
        screening = proposal.Screening(scorer, examples, [scorer.task])
        if writer and writer.lm.kind != "endpoint" and settings.task.kind != "custom":
            style = settings.task.kind == "style"
            wanted = self._rewrites(scorer.budget) if style else examples
            if targets := [replace(e, reference=start) for e in wanted if (start := self.scorable(e.reference))]:
                likelihood, share = Likelihood(writer), REWRITE_SHARE if style else screening.share
                screening = proposal.Screening(Scorer(likelihood, targets, scorer.budget), targets, [likelihood], share)
        suggested = proposal.for_outputs(examples, self.backbone, generator(settings.seed, "words"))
        return screening.vocabulary(self.backbone, self.prompt.length, settings.search.words, suggested)

    def _rewrites(self, budget: Budget) -> list[Example]:
        """The best that the task LM does under the starting prompt, or none, as references. A copy is no rewrite."""
        count = min(REWRITTEN, budget.nominal // 50)
        short = sorted(self.train[: 2 * count], key=lambda each: len(each.fields["text"]))[:count]
        if not short:
            return []
        pairs = [(self.prompt.init or "", example) for example in short]
        budget.spend(len(pairs))
        outputs = self.task.outputs(pairs)
        ranked = np.argsort(-self.task.judge(pairs, outputs), kind="stable")
        changed = [i for i in ranked if outputs[i].casefold() not in short[i].fields["text"].casefold()]
        return [replace(short[i], reference=outputs[i]) for i in changed[:SCREENED_ON_REWRITES]]


class OutputVerdict:
    """The winner must match the starting prompt's headline score, on the rows that are reported as dev."""

    def __init__(self, problem: GenerationProblem, selector: Scorer[Any]) -> None:
        self._task, self._budget, self._init = problem.task, selector.budget, problem.settings.prompt.init
        self.by_adaptor = selector.task if isinstance(selector.task, ByAdaptor) else ByAdaptor(self._task, [])
        self.dev = dev_rows(problem.splits, problem.settings.data)
        self.cost = 0 if self._init is None else 2 * len(self.dev)
        self._on_dev: dict[str, Measured] = {}

    def decide(self, winner: str) -> str:
        if self._init in (None, winner):
            return winner
        self._budget.spend(self.cost)
        return max([winner, str(self._init)], key=lambda candidate: self.on_dev(candidate).headline.mean())

    def on_dev(self, candidate: str, advance: Advance = int) -> Measured:
        if candidate not in self._on_dev:
            pairs = self.by_adaptor.pairs(candidate, self.dev)
            self._on_dev[candidate] = measure(self._task.judge, pairs, produce(self._task, pairs, advance))
        return self._on_dev[candidate]
