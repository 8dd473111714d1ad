"""The search for an instruction under which the task LM replies with the right label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.instructions import Parts
from promptopt.prompts.prompt import Prompt, PromptSource, Template
from promptopt.runs.intervals import leads
from promptopt.search.context import Context
from promptopt.search.evaluator import Objective
from promptopt.search.problem import Problem
from promptopt.search.reading import Baseline, Reading
from promptopt.search.reporting import Reporting
from promptopt.search.state import Setup
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
from promptopt.tasks.classification.predictor import NO_LABEL, Majority
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.reporting import LabelReporting
from promptopt.tasks.classification.rewards import LabelReward, balanced_reward, class_weights, truth_of

# Naming a wrong label earns this share of a right one, since it is nearer to working than naming none.
WRONG_LABEL = 0.1
# The standard errors by which a new instruction must lead the starting one.
EVIDENCE = 1.5


class InstructedProblem(Problem):
    """Selection rewards the accuracy of the greedy replies, with every class weighted alike.

    So do the steps, unless the task LM gives the labels' probabilities, which tell more from each row.
    """

    default_instruction = "Classify the text."
    last_round_prompts = 3

    def __init__(
        self, question: SaidLabel, scores: LabelScores | None, template: Template, context: Context, setup: Setup | None
    ) -> None:
        self.question, setup = question, setup or Setup(by_probabilities=scores is not None)
        super().__init__(context, setup, template, Objective(question, self._reward))
        if scores and setup.by_probabilities:
            self.objective = Objective(scores, LabelReward(balanced_reward("brier"), list(question.words)))

    def answer(self, row: Example) -> str:
        return self.question.words[row.label][0]

    def parts(self) -> Parts:
        described = descriptions(self.context.settings.task, self.context.splits.labels)
        lines = (f"\n{self.question.words[label][0]}: {text}" for label, text in described.items())
        return replace(super().parts(), glossary="".join(lines))

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        rows, replies = self.context.evaluator.known(self.objective.question, prompt)
        if self.setup.by_probabilities and rows:
            replies = replies.argmax(1)
        words = [own[0] for own in self.question.words.values()]
        said = ["" if index == NO_LABEL else words[int(index)] for index in replies.ravel()]
        return [(row, word) for row, word in zip(rows, said, strict=True) if word != self.answer(row)]

    def _reward(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        truth, said = truth_of(rows, self.question.words), replies[:, 0]
        return float(100 * class_weights(truth) @ np.where(said == truth, 1, WRONG_LABEL * (said != NO_LABEL)))


class ReplyReading(Reading):
    """The label is the one that the reply names. The starting instruction stays unless it is clearly beaten."""

    def __init__(self, problem: InstructedProblem) -> None:
        context = problem.context
        super().__init__(context, problem.template, problem.init, ReplyReporting(context.splits, context.settings.data))
        self.question = problem.question
        # Dev is small, so the last rows of the search, which selection does not reach, judge the two as well.
        spare = min(context.budget.share("duel"), len(context.train) // 2) if context.pool else 0
        self._more = context.train[len(context.train) - spare :]

    def predictor(self, prompt: PromptSource) -> Predictor:
        return ReplyClassifier.of(prompt, self.question)

    @property
    def choice_cost(self) -> int:
        return super().choice_cost + 2 * len(self._more)

    def wins(self, ours: Evaluation, theirs: Evaluation) -> bool:
        assert ours.row_scores is not None and theirs.row_scores is not None
        gains = ours.row_scores - theirs.row_scores
        if self._more:
            truth = truth_of(self._more, self.question.words)
            new, old = self.context.evaluator.replies(self.question, list(self.chosen), self._more)
            gains = np.append(gains, (new[:, 0] == truth).astype(float) - (old[:, 0] == truth))
        return leads(gains, EVIDENCE)

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        splits, empty = self.context.splits, Prompt("", self.template)
        return {**super().baselines(winner), "majority": partial(Majority, empty, splits.labels, splits.train)}


class ReplyReporting(LabelReporting):
    """Replies are slow or paid for, so as few rows are reported as in generation."""

    runners_up = 0
    advice = "Try a task.description, prompt.shots=4, proposer=endpoint or a larger task_lm."
    rows_of = staticmethod(Reporting.rows_of)

    def splits_of(self, baseline: str) -> list[str]:
        return Reporting.splits_of(self, baseline)

    def doubts(self, evaluation: Evaluation) -> list[str]:
        silent, count = sum(not dict(each)["prediction"] for each in evaluation.records), len(evaluation.records)
        found = super().doubts(evaluation) if silent < count else []
        if silent:
            rows = f"{silent:,} of {count:,} {evaluation.split} rows"
            found.insert(0, f"For {rows} the reply named no label, which counts as wrong.")
        return found
