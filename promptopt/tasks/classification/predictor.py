"""The predictors of classification."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from promptopt.data.examples import Example
from promptopt.models.interface import TaskLM
from promptopt.predictor import Advance, Answer, Evaluation, Predictor, ignore, is_empty
from promptopt.prompts.prompt import PromptSource, Verbalizer, listed_words, paired
from promptopt.runs.export import Export
from promptopt.runs.records import Metrics, Prediction
from promptopt.tasks.classification.question import LabelScores
from promptopt.tasks.classification.rewards import softmax, truth_of

# The index of the label of a row that got none.
NO_LABEL = -1


def measure(scores: np.ndarray, truth: np.ndarray) -> Metrics:
    """From any scores [rows, labels] whose largest is the prediction."""
    return measure_labels(best_labels(scores), truth)


def best_labels(scores: np.ndarray) -> np.ndarray:
    """Each row gets the index of its best label, or `NO_LABEL` if all labels tie."""
    return np.where((scores == scores[:, :1]).all(1), NO_LABEL, scores.argmax(1))


def measure_labels(predicted: np.ndarray, truth: np.ndarray) -> Metrics:
    present = np.setdiff1d(np.union1d(truth, predicted), [NO_LABEL])
    wanted, given = truth[:, None] == present, predicted[:, None] == present
    f1 = 2 * (wanted & given).sum(0) / (wanted.sum(0) + given.sum(0))
    return Metrics.of({"accuracy": np.mean(truth == predicted), "macro_f1": f1.mean()}, len(truth))


@dataclass(frozen=True, eq=False)
class LabelPredictor(Predictor):
    """A predictor that gives each label a probability."""

    labels: Sequence[str]

    @property
    def reading(self) -> str | None:
        """How the task LM's answer is read, in a few words."""
        return None

    @abstractmethod
    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        """[rows, labels]: log-probabilities, up to a constant for each row."""

    def probabilities(self, rows: Sequence[Example], advance: Advance = ignore) -> np.ndarray:
        found = np.empty((len(rows), len(self.labels)))
        # Rows of like length pack into fewer, larger batches.
        order = sorted(range(len(rows)), key=lambda i: sum(map(len, rows[i].fields.values())))
        for start in range(0, len(order), 2 * self.batch_rows):
            window = order[start : start + 2 * self.batch_rows]
            found[window] = softmax(self.scores([rows[i] for i in window]))
            advance(len(window))
        return found

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """The index of each row's label."""
        return np.asarray(probabilities.argmax(1))

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        found = self.probabilities(rows)
        answers = []
        for index, own in zip(self.decide(found), found.tolist(), strict=True):
            probabilities = dict(zip(self.labels, own, strict=True))
            if index == NO_LABEL:
                answers.append(Answer(None, probabilities, unanswered="no_label"))
            else:
                answers.append(Answer(self.labels[index], probabilities))
        return answers

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        return self.evaluation(rows, split, self.probabilities(rows, advance))

    def evaluation(self, rows: Sequence[Example], split: str, found: np.ndarray) -> Evaluation:
        """From the rows' probabilities."""
        truth = truth_of(rows, self.labels)
        predicted = np.where([is_empty(row) for row in rows], NO_LABEL, self.decide(found))
        records = [
            Prediction(
                split=split,
                fields=dict(row.fields),
                label=row.label,
                prediction="" if index == NO_LABEL else self.labels[index],
                probabilities=dict(zip(self.labels, shares.tolist(), strict=True)),
            )
            for row, index, shares in zip(rows, predicted, found, strict=True)
        ]
        metrics = measure_labels(predicted, truth)
        right = (predicted == truth).astype(float)
        return Evaluation(self.prompt.text, split, metrics, records, right, reading=self.reading)


@dataclass(frozen=True, eq=False)
class WordPredictor(LabelPredictor):
    """A predictor that compares the label words at the answer."""

    verbalizer: Verbalizer

    @property
    def reading(self) -> str:
        return "label words" if self.verbalizer.offsets is None else "calibrated label words"

    def exported(self) -> dict[str, Any]:
        verbalizer = self.verbalizer
        return {"labels": list(self.labels), "words": listed_words(verbalizer.words), "offsets": verbalizer.offsets}


@dataclass(frozen=True, eq=False)
class WordClassifier(WordPredictor):
    """It asks a loaded task LM for the words' scores."""

    lm: TaskLM

    @staticmethod
    def of(prompt: PromptSource, lm: TaskLM, verbalizer: Verbalizer) -> "WordClassifier":
        return WordClassifier(prompt, list(verbalizer.words), verbalizer, lm)

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        scores = LabelScores(self.lm, self.verbalizer.words)(paired(self.prompt, rows))
        # The offsets alone must not pick a label for a row that got no answer.
        return self.verbalizer.adjust(scores) * scores.any(1, keepdims=True)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return best_labels(probabilities)


@dataclass(frozen=True, eq=False)
class Majority(LabelPredictor):
    """The baseline that always predicts the commonest label of the training rows."""

    train: Sequence[Example]

    def scores(self, rows: Sequence[Example]) -> np.ndarray:
        return np.tile(np.bincount(truth_of(self.train, self.labels), minlength=len(self.labels)), (len(rows), 1))


def exported_words(export: Export, prompt: PromptSource, lm: TaskLM) -> LabelPredictor:
    words = {label: export.words[label] for label in export.labels}
    return WordClassifier.of(prompt, lm, Verbalizer(words, export.offsets))
