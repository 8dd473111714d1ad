"""Classification by prompting: fill the template, and compare the label words at the answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.interface import Input, Precision, Segment, TaskLM
from promptopt.prompts.template import Template
from promptopt.tasks.classification.rewards import REWARDS, calibration_offsets, class_weights
from promptopt.tasks.interface import Pair, fill_in, segments

# For each label, in order, the exact strings that are scored.
LabelWords = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Classification:
    """The one scoring path of training, `eval` and `predict`."""

    lm: TaskLM
    template: Template
    words: LabelWords
    calibrate: bool = False
    precision: Precision = "fp32"
    objective: str = "gap"

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        """[pairs, classes]: uncalibrated class scores."""
        return self.score_with(pairs, [self.words])[0]

    def score_with(self, pairs: Sequence[Pair], options: Sequence[LabelWords]) -> list[np.ndarray]:
        """Class scores under several sets of label words, for one query a pair."""
        words = list(dict.fromkeys(word for option in options for each in option.values() for word in each))
        scores = self.lm.score([self.input(*pair) for pair in pairs], words, self.precision)
        if not np.isfinite(scores).all():
            prompt, _ = pairs[int(np.isfinite(scores).all(1).argmin())]
            raise RunError(
                f"The task LM gave a NaN or infinite score for the prompt {prompt!r}, so it has no reward. "
                "Check the model's weights, or set task_lm.precision=fp32."
            )
        column = {word: index for index, word in enumerate(words)}
        return [
            np.stack([np.logaddexp.reduce(scores[:, [column[w] for w in each]], 1) for each in option.values()], 1)
            for option in options
        ]

    def reward(self, scores: np.ndarray, examples: Sequence[Example], forgiven: float = 0.0) -> float:
        """One prompt's reward, with every class weighted alike. That share of its bias is taken out first."""
        truth = self.truth(examples)
        return float(class_weights(truth) @ REWARDS[self.objective](self.calibrated(scores, examples, forgiven), truth))

    def calibrated(self, scores: np.ndarray, examples: Sequence[Example], forgiven: float = 0.0) -> np.ndarray:
        """While searching, a prompt is calibrated on the very examples that it is judged on."""
        return scores + (1.0 if self.calibrate else forgiven) * calibration_offsets(scores, self.truth(examples))

    def truth(self, examples: Sequence[Example]) -> np.ndarray:
        index = {label: i for i, label in enumerate(self.words)}
        return np.array([index[example.label] for example in examples], dtype=np.int64)

    def input(self, prompt: str, example: Example) -> Input:
        return fill_in(self.template, prompt, example)

    def cloze(self, example: Example, blanks: int, label: str) -> Input:
        """The example with a label's word as the answer, and blanks where the prompt goes."""
        word = Segment("prompt", self.words[label][0].strip())
        return segments(self.template.parts, example, {"prompt": [Segment("answer")] * blanks, "mask": [word]})
