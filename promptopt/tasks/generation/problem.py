"""Generating text, as the search sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.errors import ServerDown
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import Prompt, PromptSource, Template
from promptopt.prompts.words import Vocabulary, Wording
from promptopt.search.budget import SHARES
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective, mean_reward
from promptopt.search.problem import Problem, StepRewards
from promptopt.search.reading import Baseline, Reading
from promptopt.search.reporting import Reporting
from promptopt.search.sampling import generator, seeded
from promptopt.search.state import Setup
from promptopt.tasks.generation import GeneratingTask
from promptopt.tasks.generation.climbing import ROUND_QUERIES, Climb
from promptopt.tasks.generation.predictor import TextGenerator
from promptopt.tasks.generation.question import Generation, Likelihood

# Climbing takes the shorter half of this many rows, since they cost least, but no fewer than the second number.
CLIMBED_ON, FEWEST_CLIMBED_ON = 512, 32


class GenerationProblem(Problem):
    """The search for a prompt under which the judge scores the task LM's outputs highly."""

    # Sampled rewards are noisy.
    fewest_rows = 8

    def __init__(
        self,
        task: GeneratingTask,
        generation: Generation,
        template: Template,
        scorable: Callable[[str], str | None],
        context: Context,
        setup: Setup | None,
    ) -> None:
        """`scorable` gives the start of a wanted output as the task LM can score it, or None if it cannot."""
        super().__init__(context, setup or Setup(), template, Objective(generation, mean_reward))
        self.task, self.generation, self.scorable = task, generation, scorable
        # Selection takes fresh samples, so that a lucky one cannot win. Its replies are not saved.
        if generation.random or context.settings.prompt.mode == "per_input":
            self.selection_objective = Objective(replace(generation, draw="selection"), mean_reward)

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        return StepRewards(replies, replies)

    def propose(self) -> Vocabulary:
        """By the likelihood of wanted outputs, where that can be had and paid for, and else by the reward."""
        context, lm, prompt = self.context, self.generation.lm, self.context.proposer.prompt
        share = float(SHARES[self.task.climbing]) if self.task.climbing else 0.0
        queries = share * (1 - context.settings.search.race) * context.budget.nominal
        if lm is None or queries < prompt.length * ROUND_QUERIES or not (targets := self._targets()):
            return super().propose()
        objective, random = Objective(Likelihood(lm), mean_reward), seeded(context.settings.seed, "climb")
        climb = Climb(context.evaluator, objective, self.template, targets, context.proposer, random)
        climb.run(queries)
        self.setup.seeded = [Wording(prompt).enforce(text) for text in climb.milestones()]
        return climb.vocabulary(context.width())

    def _targets(self) -> list[Example]:
        """Rows whose reference is the exact string that the task LM should find likely."""
        pool = sorted(self.context.train[:CLIMBED_ON], key=lambda row: len(row.text(self.template.slots or ["text"])))
        starts = (
            (row, self.scorable(self.task.wanted_start(row))) for row in pool[: max(len(pool) // 2, FEWEST_CLIMBED_ON)]
        )
        return [replace(row, reference=start) for row, start in starts if start]


class GenerationReading(Reading):
    """Nothing is fitted: the task LM's output is the prediction."""

    def __init__(self, problem: GenerationProblem) -> None:
        context, report = problem.context, ExcusingReporting if problem.task.excuses_baselines else Reporting
        super().__init__(context, problem.template, problem.init, report(context.splits, context.settings.data))
        self.generation = problem.generation

    def predictor(self, prompt: PromptSource) -> Predictor:
        return TextGenerator(prompt, self.generation)

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        proposer = self.context.proposer
        if not proposer.backbone.words:
            return super().baselines(winner)
        random = RandomPrompts(self.template, proposer.prompt.length, self.context.settings.seed, proposer.vocabulary())
        return {**super().baselines(winner), "random": partial(self.predictor, random)}


class ExcusingReporting(Reporting):
    """It goes on without a baseline that the judge fails on."""

    def excuses(self, error: Exception) -> bool:
        return not isinstance(error, ServerDown)


@dataclass(frozen=True)
class RandomPrompts:
    """A `PromptSource` that draws another prompt for each row, evenly from a vocabulary."""

    template: Template
    length: int
    seed: int
    vocabulary: Vocabulary = field(compare=False)
    text: str = "(random prompts)"

    def for_rows(self, rows: Sequence[Example]) -> list[Prompt]:
        pieces = self.vocabulary.pieces
        drawn = torch.randint(len(pieces), (len(rows), self.length), generator=generator(self.seed, "baseline"))
        return [Prompt("".join(pieces[i] for i in each).strip(), self.template) for each in drawn.tolist()]

    def exported(self) -> dict[str, Any]:
        return {}
