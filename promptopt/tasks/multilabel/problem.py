"""Multi-label classification, as the search sees it. A prompt's reward is its leave-one-out score."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.predictor import Predictor
from promptopt.prompts.prompt import PromptSource
from promptopt.prompts.template import Template
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.runs.formatting import counted
from promptopt.search.evaluator import Objective
from promptopt.search.problem import SCREENED_ON, Context, Problem, StepRewards
from promptopt.search.state import Setup
from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.features import STATE, States
from promptopt.tasks.classification.fitted.views import Views
from promptopt.tasks.multilabel.fitting import fitted_tagger
from promptopt.tasks.multilabel.predictor import Tagger, truth_of


class MultiLabelProblem(Problem):
    """The search for a prompt under which the task LM's states tell which labels a row has."""

    fewest_rows = 64
    last_round_prompts = 3
    advice = "Try task.descriptions, a larger task_lm or more data."
    # A head is fitted outside the budget, and dev is scored by leave-one-out.
    choice_cost = 0

    def __init__(self, views: Views, template: Template, context: Context, setup: Setup | None) -> None:
        self.views, views.show_progress = views, context.show_progress
        context.budget.work_after = views.work(len(context.train) + len(context.dev))
        asked = context.settings.task_lm.precision
        question = States(views.lm, "fp32" if asked == "auto" else asked, np.float16)
        super().__init__(context, setup or Setup(), template, Objective(question, self._reward))

    def propose(self) -> Vocabulary:
        names, context = [own[0] for own in self.views.words.values()], self.context
        return context.proposer.before(names, context.train[:SCREENED_ON]).vocabulary(context.width())

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        rewards = np.array([self._reward(each, rows) for each in replies])
        return StepRewards(rewards, rewards)

    def predictor(self, prompt: PromptSource) -> Tagger:
        splits = self.context.splits
        return self._fitted(prompt, [*splits.train, *splits.dev])

    def runner_up(self, prompt: PromptSource) -> None:
        return None

    def choose(self, winner: PromptSource) -> PromptSource:
        self.chosen = {prompt: self.predictor(prompt) for prompt in (winner, self.init) if prompt is not None}
        return max(self.chosen, key=lambda prompt: self.evaluate(self.chosen[prompt], "dev").metrics.scores["micro_f1"])

    def finish(self, winner: Predictor) -> tuple[Predictor, list[str]]:
        splits = self.context.splits
        saved = self._fitted(
            winner.prompt, [*splits.train, *splits.dev, *(splits.test if splits.test_was_drawn else ())]
        )
        spec, threshold = saved.head.spec, next(iter(saved.thresholds.values()))
        note = f"The saved head was fitted on {counted(spec.labelled_rows, 'row')}"
        note += ", the test rows included after they were scored" * splits.test_was_drawn
        head = replace(saved.head, spec=spec.model_copy(update={"includes_test": splits.test_was_drawn}))
        return replace(saved, head=head), [f"{note}. It gives a label from a probability of {threshold:g}."]

    def _fitted(self, prompt: PromptSource, rows: Sequence[Example]) -> Tagger:
        return fitted_tagger(self.views, prompt, rows, self.context.settings.task.metric)

    def _reward(self, states: np.ndarray, rows: Sequence[Example]) -> float:
        """The per cent of the labels' variance that a head explains on rows that it was not fitted on."""
        kept = list({text_key(row): index for index, row in enumerate(rows)}.values())
        truth = truth_of(rows, self.views.labels)[kept]
        fit = ridge.regress({STATE: ridge.View(states[kept].astype(np.float32), self.views.label_states)}, truth)
        return float(100 * (1 - fit.errors.mean() / max(truth.var(0).sum(), 1e-2)))
