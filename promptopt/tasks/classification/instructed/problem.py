"""The search for an instruction under which the task LM replies with the right label."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.instructions import Parts
from promptopt.prompts.prompt import PromptSource
from promptopt.prompts.template import Template
from promptopt.search.evaluator import Objective
from promptopt.search.problem import Baseline, Context, Problem, StepRewards
from promptopt.search.state import Setup
from promptopt.tasks.classification.data import descriptions
from promptopt.tasks.classification.instructed.predictor import ReplyClassifier, SaidLabel
from promptopt.tasks.classification.predictor import NO_LABEL, Majority
from promptopt.tasks.classification.problem import LabelProblem
from promptopt.tasks.classification.rewards import class_weights, truth_of

# Naming a wrong label earns this share of a right one, since it is nearer to working than naming none.
WRONG_LABEL = 0.1


class InstructedProblem(LabelProblem):
    """A prompt's reward is the accuracy of the greedy replies, with every class weighted alike."""

    default_instruction = "Classify the text."
    advice = "Try a task.description, prompt.shots=4, proposer=endpoint or a larger task_lm."
    last_round_prompts = 3
    # Replies are slow or paid for, so as few rows are reported as in generation.
    baselines_on_every_split = False
    rows_to_report = staticmethod(Problem.rows_to_report)

    def __init__(self, question: SaidLabel, template: Template, context: Context, setup: Setup | None) -> None:
        self.question = question
        super().__init__(context, setup or Setup(), template, Objective(question, self._reward))

    def predictor(self, prompt: PromptSource) -> Predictor:
        return ReplyClassifier.of(prompt, self.question)

    def step_rewards(self, replies: np.ndarray, rows: Sequence[Example], progress: float) -> StepRewards:
        rewards = np.array([self._reward(each, rows) for each in replies])
        return StepRewards(rewards, rewards)

    def answer(self, row: Example) -> str:
        return self.question.words[row.label][0]

    def parts(self) -> Parts:
        described = descriptions(self.context.settings.task, self.context.splits.labels)
        lines = (f"\n{self.question.words[label][0]}: {text}" for label, text in described.items())
        return replace(super().parts(), glossary="".join(lines))

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        rows, replies = self.context.evaluator.known(self.question, prompt)
        words = [own[0] for own in self.question.words.values()]
        said = ["" if index == NO_LABEL else words[int(index)] for index in replies.ravel()]
        return [(row, word) for row, word in zip(rows, said, strict=True) if word != self.answer(row)]

    def baselines(self, winner: Predictor) -> Mapping[str, Baseline | None]:
        splits = self.context.splits
        return {
            **super().baselines(winner),
            "majority": partial(Majority, self.prompt(""), splits.labels, splits.train),
        }

    def doubts(self, evaluation: Evaluation) -> list[str]:
        silent, count = sum(not dict(each)["prediction"] for each in evaluation.records), len(evaluation.records)
        warning = (
            f"For {silent:,} of {count:,} {evaluation.split} rows the reply named no label, which counts as wrong."
        )
        return [warning] * bool(silent) + super().doubts(evaluation) * (silent < count)

    def _reward(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        truth, said = truth_of(rows, self.question.words), replies[:, 0]
        return float(100 * class_weights(truth) @ np.where(said == truth, 1, WRONG_LABEL * (said != NO_LABEL)))
