"""Label words are typed by the user, taken from the labels' names or found from the data. Their scores give a label."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError
from promptopt.models.mentions import word_key
from promptopt.models.model import Precision, TaskLM
from promptopt.prompts.prompt import LabelWords, Pair, Verbalizer
from promptopt.settings import TaskSettings
from promptopt.tasks.rewards import calibration_offsets, prior_offsets, truth_of
from promptopt.writing_systems import is_unspaced

log = logging.getLogger(__name__)


def given_words(task: TaskSettings, labels: Sequence[str]) -> LabelWords:
    """The words in `task.words`, or else the labels' names."""
    typed = task.words if isinstance(task.words, list | dict) else list(labels)
    if len(typed) != len(labels) or (isinstance(typed, dict) and set(typed) != set(labels)):
        raise UserError(f"task.words needs one entry for each of the labels {list(labels)}, but it is {typed}.")
    entries = [typed[label] for label in labels] if isinstance(typed, dict) else typed
    words = {}
    for label, entry in zip(labels, entries, strict=True):
        synonyms = [word.strip() for word in ([entry] if isinstance(entry, str) else entry)]
        if not synonyms or not all(synonyms):
            raise UserError(f"task.words has an empty entry for the label {label!r}.")
        if any(word[0] in "Ġ▁" for word in synonyms):
            raise UserError("Type task.words as plain words, without Ġ or ▁. The leading space is added for you.")
        words[label] = [
            f" {word}" if task.word_space and not is_unspaced(word) else word for word in dict.fromkeys(synonyms)
        ]
    if isinstance(task.words, list):
        _check_order(words)
    return words


def reply_words(task: TaskSettings, labels: Sequence[str]) -> LabelWords:
    """Return the words to look for in a reply, where spaces and capitals make no difference."""
    words = given_words(task.model_copy(update={"word_space": False}), labels)
    check_distinct(words, str.casefold)
    return words


def _check_order(words: LabelWords) -> None:
    """A list of words goes by the order of the labels, which the user may have taken to be another."""
    pairs = ", ".join(f"{label!r}: {' or '.join(repr(word.strip()) for word in own)}" for label, own in words.items())
    names = {word_key(label) for label in words}
    for label, own in words.items():
        if taken := [word.strip() for word in own if word_key(word) in names - {word_key(label)}]:
            raise UserError(
                f"task.words gives the label {label!r} the word {taken[0]!r}, which is another label's name. The pairs "
                f"are {pairs}. List the words in that order, or pair them yourself: 'task.words={{LABEL: WORD, ...}}'."
            )
    log.info("The labels and their words are %s.", pairs)


def check_distinct(words: LabelWords, tokenize: Callable[[str], Hashable]) -> None:
    """Two labels with the same tokens would always tie."""
    owners: dict[Hashable, str] = {}
    for label, synonyms in words.items():
        for word in synonyms:
            owner = owners.setdefault(tokenize(word), label)
            if owner != label:
                raise UserError(
                    f"The labels {owner!r} and {label!r} have the same label word for this model, "
                    f"{word.strip()!r}. Give them different ones in task.words."
                )


def opening_a_reply(words: LabelWords) -> LabelWords:
    """A chat model's reply starts without a space, and often with a capital."""
    bare = {label: [word.strip() for word in own] for label, own in words.items()}
    taken = {word for own in bare.values() for word in own}
    return {
        label: [*own, *dict.fromkeys(c for word in own if (c := word[0].upper() + word[1:]) not in taken)]
        for label, own in bare.items()
    }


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


def calibrated(
    words: LabelWords, scores: np.ndarray, rows: Sequence[Example], priors: Mapping[str, float] | None = None
) -> Verbalizer:
    """Return the verbalizer whose offsets take out the bias of these scores, and then favour the commoner labels."""
    truth = truth_of(rows, words)
    offsets = calibration_offsets(scores, truth)
    if priors:
        offsets = offsets + prior_offsets(scores + offsets, truth, np.array([priors[label] for label in words]))
    return Verbalizer(words, dict(zip(words, offsets.tolist(), strict=True)))
