"""Reading a label from what the task LM writes, exactly as a user who pastes the prompt would."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import Decoding, Input, Request, TaskLM, Usage
from promptopt.models.mentions import named_label
from promptopt.prompts.prompt import LabelWords, Pair, PromptSource, listed_words, paired
from promptopt.runs.export import ReplyExport
from promptopt.tasks.classification.predictor import NO_LABEL, LabelPredictor, best_labels


@dataclass(frozen=True, eq=False)
class SaidLabel:
    """The `Question` whose replies are the index of the label that a greedy reply names, or `NO_LABEL`."""

    lm: TaskLM
    words: LabelWords
    max_new_tokens: int
    usage: Usage

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        owners = {word: index for index, own in enumerate(self.words.values()) for word in own}
        requests = [Request(prompt.render(row), 1, 0) for prompt, row in pairs]
        stop = _next_example(requests[0].input) if requests else ""
        replies = self.lm.generate(requests, Decoding(1, stop, self.max_new_tokens, False))
        found = np.full((len(pairs), 1), NO_LABEL, np.float32)
        self.usage.searched += len(pairs)
        for row, (request, (reply,)) in enumerate(zip(requests, replies, strict=True)):
            if (label := named_label(reply, owners)) is None:
                self.usage.note_unanswered(request.input, reply)
            else:
                found[row] = label
        return found


def _next_example(segments: Input) -> str:
    """A model may go on to make up another example, which starts as the template does, such as with "Text:"."""
    lead = "".join(text for role, text in takewhile(lambda each: each.role != "text", segments) if role == "template")
    heading = lead.rstrip().rpartition("\n")[2]
    return f"\n{heading}" if heading else ""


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
        return best_labels(probabilities)

    def exported(self) -> dict[str, Any]:
        reply = ReplyExport(max_new_tokens=self.question.max_new_tokens)
        return {"labels": list(self.labels), "words": listed_words(self.question.words), "reply": reply}
