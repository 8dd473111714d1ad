"""The search for a prompt under which the label words tell the labels apart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads.windows import Excerpt, excerpts
from promptopt.prompts.prompt import PromptSource, Template, Verbalizer
from promptopt.prompts.words import Vocabulary
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective
from promptopt.search.problem import Problem, StepRewards
from promptopt.search.state import Setup
from promptopt.tasks.classification.predictor import measure
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.rewards import LabelReward, balanced_reward, truth_of
from promptopt.tasks.classification.setup import Classification
from promptopt.tasks.classification.verbalizers import calibrated

# A bias towards a class is easier to mend than a poor separation, so a lenient start overlooks this share of it.
FORGIVEN_BIAS = 0.7
# The share of the pool, the surest rows first, that rewards the steps.
TAUGHT_SHARE = 0.8


def search_on_all_rows(context: Context, excerpt: Excerpt = None) -> None:
    """The pool's guesses join the labelled rows. So does dev, where test gives the reported score."""
    splits, pool = context.splits, context.pool
    guessed = (pool.surer(TAUGHT_SHARE) or pool.surer(1.0)) if pool else []
    rows = [*splits.train, *(splits.dev if splits.test else ()), *guessed]
    context.search_on(excerpts(rows, excerpt), excerpts(splits.dev, excerpt))


class WordProblem(Problem):
    """A prompt's reward is a function of its label words' scores."""

    def __init__(self, task: Classification, setup: Setup) -> None:
        self.task = replace(task, template=Template.parse(setup.template)) if setup.template else task
        self.reward = task.reward(setup.calibrate)
        exact = Objective(question := LabelScores(task.lm, setup.words, setup.precision), self.reward)
        super().__init__(task.context, setup, self.task.template, exact)
        if task.context.settings.search.estimate and task.can.fill_masks:
            estimates = replace(question, estimate=True, precision=setup.estimate_precision or setup.precision)
            self.objective = Objective(estimates, self.reward, is_estimate=True)

    def propose(self) -> Vocabulary:
        return self.task.propose(self.setup.words, self.selection_objective.question, self.setup.calibrate)

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        settings, rewards = self.context.settings, np.array([self.reward(each, rows) for each in replies])
        # The user's own reward is on a scale of its own, so nothing is mixed into it.
        if settings.task.reward or not settings.search.lenient_start:
            return StepRewards(rewards, rewards)
        lenient = LabelReward(balanced_reward("likelihood"), self.reward.labels, self.reward.unbiased or FORGIVEN_BIAS)
        early = np.array([lenient(each, rows) for each in replies])
        return StepRewards(rewards, progress * rewards + (1 - progress) * early)

    def validation_score(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        return measure(self.reward.calibrated(replies, rows), truth_of(rows, self.reward.labels)).scores["accuracy"]

    def known_verbalizer(self, prompt: PromptSource) -> Verbalizer | None:
        """The search's words, with offsets from the training rows that the prompt has met. None if it met none."""
        if not self.setup.calibrate:
            return Verbalizer(self.setup.words)
        rows, scores = self.context.evaluator.known(self.selection_objective.question, prompt)
        searched = set(map(id, self.context.searched))
        kept = [index for index, row in enumerate(rows) if id(row) in searched]
        met = [rows[index] for index in kept]
        return calibrated(self.setup.words, scores[kept], met, self.context.shares) if kept else None
