"""A problem whose reward comes from generated text, or from the user's function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.policy.policy import Vocabulary
from promptopt.prompts.wording import Wording
from promptopt.search import proposal
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Scorer
from promptopt.search.per_input import ByAdaptor
from promptopt.search.problem import Problem, StepRewards
from promptopt.search.progress import Advance
from promptopt.search.sampling import generator, seeded
from promptopt.search.state import Setup
from promptopt.tasks.generation.climbing import ROUND_QUERIES, Climb
from promptopt.tasks.generation.evaluation import Measured, dev_rows, measure, produce
from promptopt.tasks.generation.likelihood import Likelihood
from promptopt.tasks.generation.question import Generation

SCREENED_ON = 8
# The climb draws on the shorter half of this many examples, since they cost least.
CLIMBED_ON = 512
# A rewrite that starts as its input does tends to keep the content. This many words count as the start.
START_WORDS = 3
# The climb's share of the queries before the race. Beside sampling and judging, a likelihood costs next to nothing.
CLIMB_SHARES = {"style": 0.9, "generate": 0.5}
# Sampled rewards are noisy, so the race starts with this many examples or more.
FIRST_HEAT = 8


@dataclass(frozen=True)
class GenerationProblem(Problem):
    task: Generation
    # The template's slots for the data.
    slots: Sequence[str]
    # The start of a wanted output, as the task LM can score it; or None if it cannot.
    scorable: Callable[[str], str | None]

    @property
    def first_heat(self) -> int:
        return max(super().first_heat, FIRST_HEAT)

    def scorer(self, setup: Setup, budget: Budget) -> Scorer[Generation]:
        return Scorer(self.task, [*self.splits.train, *self.splits.dev], budget)

    def selector(self, scorer: Scorer[Generation]) -> Scorer[Any]:
        """It takes fresh draws, so that a lucky sample cannot win."""
        task = replace(self.task, draw="selection")
        if self.prompt.mode == "per_input":
            return Scorer(ByAdaptor(task, self.slots), scorer.examples, scorer.budget)
        return Scorer(task, scorer.examples, scorer.budget) if task.random else scorer

    def step_rewards(
        self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example], progress: float
    ) -> StepRewards:
        return StepRewards(scores, scores)

    def merit(self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example]) -> float:
        return self.task.reward(scores, examples)

    def verdict(self, selector: Scorer[Any]) -> "OutputVerdict":
        return OutputVerdict(self, selector)

    def _settle(self, budget: Budget) -> Setup:
        return Setup()

    def _propose(self, scorer: Scorer[Any], setup: Setup) -> Vocabulary:
        """By the likelihood of wanted outputs, where that can be had and paid for, and else by the reward."""
        settings, budget, length = self.settings, scorer.budget, self.prompt.length
        queries = CLIMB_SHARES.get(settings.task.kind, 0) * (1 - settings.search.race) * budget.nominal
        if self.task.writer and queries >= length * ROUND_QUERIES and (targets := self._targets()):
            likelihood = Scorer(Likelihood(self.task.writer), targets, budget)
            climb = Climb(likelihood, self.backbone, seeded(settings.seed, "climb"), [[] for _ in range(length)])
            climb.run(queries)
            setup.seeded = [Wording(self.prompt).enforce(prompt) for prompt in climb.milestones()]
            return climb.vocabulary(self.width())
        examples = self.train[:SCREENED_ON]
        suggested = proposal.for_outputs(examples, self.backbone, generator(settings.seed, "words"))
        screening = proposal.Screening(scorer, examples, [scorer.task])
        return screening.vocabulary(self.backbone, length, self.width(), suggested)

    def _targets(self) -> list[Example]:
        """Examples whose reference is what the task LM should find likely: for style, the input's own start."""
        pool = sorted(self.train[:CLIMBED_ON], key=lambda each: len(each.text(self.slots)))
        style, found = self.settings.task.kind == "style", []
        for example in pool[: max(len(pool) // 2, 4 * SCREENED_ON)]:
            wanted = " ".join(example.fields["text"].split()[:START_WORDS]) if style else example.reference
            if start := self.scorable(wanted):
                found.append(replace(example, reference=start))
        return found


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
