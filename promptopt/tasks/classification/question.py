"""What classification asks the task LM: how likely each label's words are at the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.errors import RunError
from promptopt.models.interface import Precision, TaskLM
from promptopt.prompts.prompt import LabelWords, Pair


@dataclass(frozen=True, eq=False)
class LabelScores:
    """The `Question` whose replies are uncalibrated label scores, [pairs, labels]."""

    lm: TaskLM
    words: LabelWords
    precision: Precision = "fp32"
    estimate: bool = False

    def __call__(self, pairs: Sequence[Pair]) -> np.ndarray:
        return label_scores(self.lm, [self.words], pairs, self.precision, self.estimate)[0]


def label_scores(
    lm: TaskLM,
    options: Sequence[LabelWords],
    pairs: Sequence[Pair],
    precision: Precision = "fp32",
    estimate: bool = False,
) -> list[np.ndarray]:
    """Label scores under several sets of words, for one query a pair. The probabilities of synonyms add up."""
    words = list(dict.fromkeys(word for option in options for each in option.values() for word in each))
    scores = (lm.estimate if estimate else lm.score)([prompt.render(row) for prompt, row in pairs], words, precision)
    if not np.isfinite(scores).all():
        prompt, _ = pairs[int(np.isfinite(scores).all(1).argmin())]
        raise RunError(
            f"The task LM gave a NaN or infinite score for the prompt {prompt.text!r}, so it has no reward. "
            "Check the model's weights, or set task_lm.precision=fp32."
        )
    column = {word: index for index, word in enumerate(words)}
    # An input that got no label word keeps 0 for every label, however many synonyms each has.
    answered = scores.any(1, keepdims=True)
    return [
        answered * np.stack([np.logaddexp.reduce(scores[:, [column[w] for w in own]], 1) for own in option.values()], 1)
        for option in options
    ]
