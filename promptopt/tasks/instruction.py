"""Classification by instruction: the label is whichever one the task LM names in its reply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.data.labels import descriptions
from promptopt.errors import UserError
from promptopt.predictor import Evaluation, Predictor
from promptopt.prompts.instructions import Parts
from promptopt.prompts.prompt import PromptSource, Template
from promptopt.runs.intervals import leads
from promptopt.search.evaluator import Objective
from promptopt.search.state import Choices
from promptopt.settings import Settings
from promptopt.tasks.classifiers import NO_LABEL, ReplyClassifier
from promptopt.tasks.labels import LabelTask
from promptopt.tasks.rewards import LabelReward, balanced_reward, class_weights, truth_of
from promptopt.tasks.task import Workload
from promptopt.tasks.verbalizers import LabelScores, check_distinct, opening_a_reply, reply_words

DEFAULT_TEMPLATE = "{prompt}\n\nText: {text}\nLabel: {mask}"
# Naming a wrong label earns this fraction of a right one, since it is nearer to working than naming none.
WRONG_LABEL = 0.1
# A new instruction must lead the starting one by this many standard errors.
EVIDENCE = 1.5


class InstructionTask(LabelTask):
    """Selection rewards the accuracy of the greedy replies, with every class weighted alike.

    So do the steps, unless the task LM gives the labels' probabilities, which tell more from each row.
    """

    default_instruction = "Classify the text."
    last_round_prompts = 3
    advice = "Try a task.description, prompt.shots=4, proposer=endpoint or a larger task_lm."

    def __init__(self, settings: Settings, splits: Splits, pins: Mapping[str, str], show_progress: bool) -> None:
        super().__init__(settings, splits, pins, show_progress)
        task = settings.task
        if not self.lm.can.generate:
            raise UserError(
                f"{settings.task_lm.name} is a masked model, which cannot reply to an instruction. "
                "Set task_lm=smollm2-instruct or flan-t5-base, or prompt.style=words."
            )
        if task.words == "auto":
            raise UserError("task.words=auto is for prompt.style=words. Give the words, or leave task.words out.")
        self.given = reply_words(task, splits.labels)
        self.question = self.reply_question()
        self.template = Template.parse(task.template or DEFAULT_TEMPLATE).for_causal()

    def needs(self) -> list[tuple[str, int, str]]:
        dev = len(self.reported_rows["dev"])
        return [(f"comparing with the starting instruction on {dev:,} dev rows", 2 * dev, "use fewer")]

    def workload(self) -> Workload:
        prompts = 3 + (self.settings.task.manual is not None)
        return Workload(prompts * len(self.splits.test or self.reported_rows["dev"]), 1, self.question.max_new_tokens)

    def set_up(self, choices: Choices | None) -> None:
        if self.pool:
            self.search_on([*self.splits.train, *self.pseudo_labelled()], self.splits.dev)
        scores = self._label_scores()
        self.choices = choices or Choices(by_probabilities=scores is not None)
        self.objective = self.exact_objective = Objective(self.question, self._reward)
        if scores and self.choices.by_probabilities:
            self.objective = Objective(scores, LabelReward(balanced_reward("brier"), self.splits.labels))

    def answer(self, row: Example) -> str:
        return self.given[row.label][0]

    def parts(self) -> Parts:
        described = descriptions(self.settings.task, self.splits.labels)
        lines = (f"\n{self.given[label][0]}: {text}" for label, text in described.items())
        return replace(super().parts(), glossary="".join(lines))

    def mistakes(self, prompt: PromptSource) -> list[tuple[Example, str]]:
        rows, replies = self.evaluator.known(self.objective.question, prompt)
        if self.choices.by_probabilities and rows:
            replies = replies.argmax(1)
        words = [own[0] for own in self.given.values()]
        said = ["" if index == NO_LABEL else words[int(index)] for index in replies.ravel()]
        return [(row, word) for row, word in zip(rows, said, strict=True) if word != self.answer(row)]

    def predictor(self, prompt: PromptSource) -> Predictor:
        return ReplyClassifier(prompt, self.splits.labels, self.question)

    @property
    def choice_cost(self) -> int:
        return super().choice_cost + 2 * len(self._duel_rows())

    def wins(self, ours: Evaluation, theirs: Evaluation) -> bool:
        """The starting instruction stays unless it is clearly beaten."""
        assert ours.row_scores is not None and theirs.row_scores is not None
        gains = ours.row_scores - theirs.row_scores
        if rows := self._duel_rows():
            truth = truth_of(rows, self.given)
            new, old = self.evaluator.replies(self.question, list(self.chosen), rows)
            gains = np.append(gains, (new[:, 0] == truth).astype(float) - (old[:, 0] == truth))
        return leads(gains, EVIDENCE)

    def doubts(self, evaluation: Evaluation) -> list[str]:
        count = len(evaluation.records)
        silent = sum(not dict(each)["prediction"] for each in evaluation.records)
        found = super().doubts(evaluation) if silent < count else []
        if silent:
            rows = f"{silent:,} of {count:,} {evaluation.split} rows"
            found.insert(0, f"For {rows} the reply named no label, which counts as wrong.")
        return found

    def _duel_rows(self) -> list[Example]:
        """Dev is small, so the last rows of the search, which selection does not reach, judge the two as well."""
        spare = min(self.budget.queries_for("duel"), len(self.train) // 2) if self.pool else 0
        return self.train[len(self.train) - spare :]

    def _label_scores(self) -> LabelScores | None:
        """Return the question for the labels' probabilities at the start of the reply, if the task LM gives them."""
        spaced = {label: [f" {word}" for word in own] for label, own in self.given.items()}
        words = opening_a_reply(self.given) if self.lm.can.chat else spaced
        try:
            check_distinct(words, self.lm.word_key)
        except UserError:
            return None
        return LabelScores(self.lm, words) if self.lm.can.score_any_word else None

    def _reward(self, replies: np.ndarray, rows: Sequence[Example]) -> float:
        truth = truth_of(rows, self.given)
        said = replies[:, 0]
        return float(100 * class_weights(truth) @ np.where(said == truth, 1, WRONG_LABEL * (said != NO_LABEL)))
