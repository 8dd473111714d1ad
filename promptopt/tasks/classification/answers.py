"""Choosing how a prompt's answer is read: which label words, and whether to calibrate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from promptopt.data.examples import Example
from promptopt.prompts.words import is_plain_word
from promptopt.tasks.classification.label_words import automatic_words
from promptopt.tasks.classification.question import Classification, LabelWords
from promptopt.tasks.classification.rewards import calibration_offsets, macro_f1


@dataclass(frozen=True)
class Answer:
    words: LabelWords
    offsets: dict[str, float] | None = None

    def adjust(self, scores: np.ndarray) -> np.ndarray:
        return scores if self.offsets is None else scores + [self.offsets[label] for label in self.words]


@dataclass(frozen=True)
class AnswerOptions:
    """`words` are ready-made sets, and `automatic` adds one found from the data. Ties go to the earlier."""

    words: Sequence[LabelWords]
    automatic: bool
    calibrate: Sequence[bool]

    @property
    def fixed(self) -> bool:
        return not self.automatic and len(self.words) == 1 and not any(self.calibrate)

    @property
    def plain(self) -> list[Answer]:
        """The reading with nothing fitted, if the settings allow one."""
        return [] if all(self.calibrate) else [Answer(words) for words in self.words[:1]]


class AnswerChooser:
    """Words and offsets are fitted on train alone, and dev macro-F1 chooses among them."""

    def __init__(
        self, task: Classification, options: AnswerOptions, train: Sequence[Example], dev: Sequence[Example]
    ) -> None:
        self.task = replace(task, precision="fp32")
        self.options = options
        self.train, self.dev = train, dev
        # The queries that one choice takes.
        self.cost = 0 if options.fixed else (1 + options.automatic) * len(train) + len(dev)

    def choose(self, prompt: str, also: Sequence[LabelWords] = ()) -> tuple[Answer, float]:
        """The best answer for this prompt, and its dev macro-F1."""
        task, options = self.task, [*self.options.words, *also]
        if self.options.fixed:
            return Answer(options[0]), 0.0
        train_truth, dev_truth = task.truth(self.train), task.truth(self.dev)
        if self.options.automatic:
            candidates = [word for word in task.lm.whole_words() if is_plain_word(word)]
            log_probs = task.lm.fill([task.input(prompt, example) for example in self.train], candidates)
            options.append(automatic_words(log_probs[:, 0], train_truth, list(task.words), candidates))
        tried = []
        all_scores = task.score_with([(prompt, example) for example in [*self.train, *self.dev]], options)
        for words, scores in zip(options, all_scores, strict=True):
            offsets = fit_offsets(words, scores[: len(self.train)], train_truth)
            for calibrate in self.options.calibrate:
                answer = Answer(words, offsets if calibrate else None)
                tried.append((answer, macro_f1(answer.adjust(scores[len(self.train) :]).argmax(1), dev_truth)))
        return max(tried, key=lambda pair: pair[1])


def fit_offsets(words: LabelWords, scores: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    return dict(zip(words, calibration_offsets(scores, truth).tolist(), strict=True))
