"""Choosing a prompt's verbalizer: which label words, and whether to calibrate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import TaskLM
from promptopt.prompts.prompt import LabelWords, PromptSource, Verbalizer, paired
from promptopt.prompts.words import is_plain_word
from promptopt.search.evaluator import Evaluator
from promptopt.tasks.classification.label_words import automatic_words
from promptopt.tasks.classification.predictor import WordClassifier, measure
from promptopt.tasks.classification.question import label_scores
from promptopt.tasks.classification.rewards import calibration_offsets, share_offsets, truth_of

# How common each label is in use. None stands for equally common.
Shares = Mapping[str, float] | None


@dataclass(frozen=True)
class VerbalizerOptions:
    """The verbalizers that the settings allow. Ties go to the earlier."""

    # The user's words, or else the labels' names. They may be unusable, and then `ready` is empty.
    given: LabelWords
    # The sets of words that need no data.
    ready: Sequence[LabelWords]
    # Whether words that are found from the data are tried too.
    automatic: bool
    calibrate: Sequence[bool]
    # From the task LM's whole words, each with its space, to those that automatic words are picked from.
    spell: Callable[[tuple[str, ...]], Sequence[str]] = list
    # For a head: what some labels mean.
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @property
    def fixed(self) -> bool:
        return not self.automatic and len(self.ready) == 1 and not any(self.calibrate)

    @property
    def plain(self) -> list[Verbalizer]:
        """The verbalizer with nothing fitted, if the settings allow one."""
        return [] if all(self.calibrate) else [Verbalizer(words) for words in self.ready[:1]]


@dataclass(frozen=True)
class VerbalizerChooser:
    """It fits words and offsets on `train`, and chooses among them by macro-F1 on `dev`."""

    evaluator: Evaluator
    lm: TaskLM
    options: VerbalizerOptions
    train: Sequence[Example]
    dev: Sequence[Example]
    shares: Shares = None

    @property
    def cost(self) -> int:
        """The queries that one choice takes."""
        return 0 if self.options.fixed else (1 + self.options.automatic) * len(self.train) + len(self.dev)

    def choose(self, prompt: PromptSource, also: Sequence[LabelWords] = ()) -> tuple[Verbalizer, float]:
        """The best verbalizer for this prompt, and its macro-F1."""
        options, labels, ask = [*self.options.ready, *also], list(self.options.given), self.evaluator.ask_once
        if self.options.fixed:
            return Verbalizer(options[0]), 0.0
        if self.options.automatic:
            candidates = self.options.spell(tuple(filter(is_plain_word, self.lm.whole_words())))
            inputs = [each.render(row) for each, row in paired(prompt, self.train)]
            log_probs = ask(partial(self.lm.fill, words=candidates), inputs)
            options.append(automatic_words(log_probs[:, 0], truth_of(self.train, labels), labels, candidates))
        tried, count = [], len(self.train)
        found = ask(partial(label_scores, self.lm, options), paired(prompt, [*self.train, *self.dev]))
        for words, scores in zip(options, found, strict=True):
            for calibrate in self.options.calibrate:
                verbalizer = calibrated(words, scores[:count], self.train) if calibrate else Verbalizer(words)
                metrics = measure(verbalizer.adjust(scores[count:]), truth_of(self.dev, labels))
                tried.append((metrics.scores["macro_f1"], verbalizer, scores[:count]))
        score, best, on_train = max(tried, key=lambda each: each[0])
        # The shares come after the comparison, since dev need not have them.
        if self.shares and best.offsets is not None:
            best = calibrated(best.words, on_train, self.train, self.shares)
        return best, score


def calibrated_classifier(
    prompt: PromptSource, lm: TaskLM, words: LabelWords, rows: Sequence[Example], shares: Shares = None
) -> WordClassifier:
    """The prompt with these words, and with offsets from its scores on these rows."""
    (scores,) = label_scores(lm, [words], paired(prompt, rows))
    return WordClassifier.of(prompt, lm, calibrated(words, scores, rows, shares))


def calibrated(words: LabelWords, scores: np.ndarray, rows: Sequence[Example], shares: Shares = None) -> Verbalizer:
    """The verbalizer whose offsets take out the bias of these label scores, and then favour the commoner labels."""
    truth = truth_of(rows, words)
    offsets = calibration_offsets(scores, truth)
    if shares:
        offsets = offsets + share_offsets(scores + offsets, truth, np.array([shares[label] for label in words]))
    return Verbalizer(words, dict(zip(words, offsets.tolist(), strict=True)))
