"""The predictors of a run with a head: the head itself, and its text prompt alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.heads.frozen import FrozenLM
from promptopt.heads.head import Head
from promptopt.heads.readers import StateReader
from promptopt.predictor import Advance, Evaluation, ignore
from promptopt.prompts.prompt import Prompt, Verbalizer, paired
from promptopt.tasks.classification.predictor import LabelPredictor, WordPredictor
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.rewards import softmax


@dataclass(frozen=True, eq=False)
class TextPrompt(WordPredictor):
    """Like `WordClassifier`. Where it can, it computes the words' scores from the states that the store has."""

    prompt: Prompt
    lm: FrozenLM

    @staticmethod
    def of(prompt: Prompt, lm: FrozenLM, verbalizer: Verbalizer) -> "TextPrompt":
        return TextPrompt(prompt, list(verbalizer.words), verbalizer, lm)

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        words, plan, reader = self.verbalizer.words, self.lm.plan, StateReader(self.lm, self.prompt)
        if not (plan.can.fill_masks and all(plan.token_count(word) == 1 for own in words.values() for word in own)):
            return self.verbalizer.adjust(LabelScores(self.lm(), words)(paired(self.prompt, rows)))
        states = np.pad(reader.features(rows), ((0, 0), (0, 1)), constant_values=1)
        found = [np.logaddexp.reduce(states @ reader.output_rows(own).T, 1) for own in words.values()]
        return self.verbalizer.adjust(np.stack(found, 1))


@dataclass(frozen=True, eq=False)
class HeadClassifier(LabelPredictor):
    """One label a row, from a head. Its `prompt` is the text that the run exports, which the head need not use."""

    head: Head
    # In a run: that text with label words, and the other fields of the export.
    alone: TextPrompt | None = None
    fields: Callable[[], dict[str, Any]] = dict

    @property
    def reading(self) -> str:
        return self.head.reading

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return self.head.scores(rows)

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return self.head.cuts(rows)

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        return self.head.vectors(rows)

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        return self.evaluation(rows, split, softmax(self.head.honest_scores(rows, split, advance)))

    def load(self) -> None:
        self.head.load()

    def exported(self) -> dict[str, Any]:
        return self.fields()
