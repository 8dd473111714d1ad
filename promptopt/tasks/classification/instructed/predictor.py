"""Reading a label from what the task LM writes, exactly as a user who pastes the prompt would."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import Decoding, Request, TaskLM
from promptopt.models.outputs import first_said
from promptopt.prompts.prompt import LabelWords, Pair, PromptSource, listed_words, paired
from promptopt.runs.export import ReplyExport
from promptopt.tasks.classification.predictor import NO_LABEL, LabelPredictor


@dataclass(frozen=True, eq=False)
class SaidLabel:
    """The `Question` whose replies are the index of the label that a greedy reply names first, or `NO_LABEL`."""

    lm: TaskLM
    words: LabelWords
    max_new_tokens: int

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        owners = {word: index for index, own in enumerate(self.words.values()) for word in own}
        requests = [Request(prompt.render(row), 1, 0) for prompt, row in pairs]
        replies = self.lm.generate(requests, Decoding(1, "\n", self.max_new_tokens, False))
        said = (first_said(reply, list(owners)) for (reply,) in replies)
        return np.array([[owners[words[0]] if words else NO_LABEL] for words in said], np.float32)


@dataclass(frozen=True, eq=False)
class ReplyClassifier(LabelPredictor):
    """A reply that names no label predicts none, and counts as wrong. A named label gets all of the probability."""

    question: SaidLabel
    batch_rows = 32

    @staticmethod
    def of(prompt: PromptSource, question: SaidLabel) -> "ReplyClassifier":
        return ReplyClassifier(prompt, list(question.words), question)

    @property
    def reading(self) -> str:
        return "greedy reply"

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        said = self.question(paired(self.prompt, rows))
        return np.where((said == np.arange(len(self.labels))) | (said == NO_LABEL), 0.0, -np.inf)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return np.where(probabilities.max(1) == 1, probabilities.argmax(1), NO_LABEL)

    def exported(self) -> dict[str, Any]:
        reply = ReplyExport(max_new_tokens=self.question.max_new_tokens)
        return {"labels": list(self.labels), "words": listed_words(self.question.words), "reply": reply}
