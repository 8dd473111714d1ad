"""The objective of a run, as the search sees it. The search itself knows no kind of task."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from promptopt.data.examples import Example
from promptopt.prompts.instructions import Parts
from promptopt.prompts.prompt import Prompt, PromptSource, Template, demonstration
from promptopt.prompts.words import Vocabulary
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective
from promptopt.search.screening import Screening
from promptopt.search.state import Setup

SCREENED_ON = 8


class StepRewards(NamedTuple):
    """A step's rewards, both in a shape that `Learner.update` takes."""

    raw: np.ndarray
    # What the learner is given, which may be more lenient early in a run.
    shaped: np.ndarray


class Problem:
    """What is asked about a prompt, how that is rewarded, and which words to start among."""

    # The fewest rows that successive halving may judge a prompt on.
    fewest_rows = 0
    # The last round of successive halving has so few rows that its queries would pay for this many prompts.
    last_round_prompts = 12
    # Where the search for an instruction starts if the user gives none.
    default_instruction: str | None = None

    def __init__(self, context: Context, setup: Setup, template: Template, objective: Objective) -> None:
        self.context, self.setup, self.template = context, setup, template
        # The first rewards the steps, and the second ranks the finalists.
        self.objective = self.selection_objective = objective
        init = context.settings.prompt.init
        # The sentences that the search for an instruction starts from. Without prompt.init, they stand in for it.
        self.start = init or context.settings.task.description or self.default_instruction
        if context.settings.prompt.is_instruction and init is None and self.start:
            init = self.parts().around(self.start)
        self.init = None if init is None else self.prompt(init)

    def prompt(self, text: str) -> Prompt:
        return Prompt(text, self.template)

    def propose(self) -> Vocabulary:
        """The words that the policy starts among. This may add prompts to `setup.seeded`."""
        context, rows = self.context, self.context.train[:SCREENED_ON]
        screening = Screening(context.evaluator, self.objective.question, [self.objective.reward], self.template, rows)
        return screening.vocabulary(context.proposer, context.width(), context.proposer.broadly(rows))

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        """From a step's replies [prompts, rows, width]."""
        rewards = np.array([self.objective.reward(each, rows) for each in replies])
        return StepRewards(rewards, rewards)

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        """What ranks the greedy prompts on dev, in a run without successive halving."""
        return self.selection_objective.reward(replies, rows)

    def answer(self, row: Example) -> str:
        """What the task LM should reply, as a brief or a demonstration shows it."""
        return row.reference

    def parts(self) -> Parts:
        """What an instruction is completed with."""
        shown = [
            demonstration(self.template, dict(row.fields), self.answer(row)) for row in self.context.demonstrations
        ]
        labels = [self.answer(Example({}, label)) for label in self.context.splits.labels]
        return Parts(labels, shown, self.context.settings.prompt.shots)

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        """The rows that a prompt is known to do badly on, each with its wrong answer if that was kept."""
        rows, replies = self.context.evaluator.known(self.objective.question, prompt)
        return [(row, "") for row, own in zip(rows, replies, strict=True) if own.mean() < replies.mean()]
