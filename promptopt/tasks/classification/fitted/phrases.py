"""Asking a masked model for whole phrases that lead from a text to its label, as LM-BFF does (Gao et al. 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import Input, Segment, TaskLM
from promptopt.prompts.prompt import segments
from promptopt.prompts.template import Template
from promptopt.prompts.verbalizer import LabelWords
from promptopt.search.evaluator import Evaluator

BEAM = 2


@dataclass(frozen=True)
class PhraseSearch:
    """A beam search. It writes one word at a time, by its mean log-probability between the rows and their labels."""

    evaluator: Evaluator
    lm: TaskLM
    template: Template
    answers: LabelWords
    # The words that a phrase may use, each with its leading space.
    words: Sequence[str]
    rows: Sequence[Example]

    def cost(self, length: int) -> int:
        return len(self.rows) * (1 + BEAM * (length - 1))

    def phrases(self, length: int) -> list[str]:
        """The likeliest phrases of this many words, best first."""
        beam = {"": 0.0}
        for blanks in range(length, 0, -1):
            inputs = [self._input(row, start, blanks) for start in beam for row in self.rows]
            found = self.evaluator.ask_once(partial(self.lm.fill, words=self.words), inputs)
            means = found[:, 0].reshape(len(beam), len(self.rows), -1).mean(1)
            longer = {
                start + self.words[word]: score + float(own[word])
                for (start, score), own in zip(beam.items(), means, strict=True)
                for word in np.argsort(-own, kind="stable")[: BEAM + length]
                if self.words[word].strip() not in start.split()
            }
            beam = dict(sorted(longer.items(), key=lambda item: -item[1])[:BEAM])
            if not beam:
                break
        return [phrase.strip() for phrase in beam]

    def _input(self, row: Example, start: str, blanks: int) -> Input:
        written = [Segment("prompt", start.strip())] * bool(start)
        answer = Segment("prompt", self.answers[row.label][0].strip())
        return segments(self.template.parts, row, {"prompt": written + [Segment("answer")] * blanks, "mask": [answer]})
