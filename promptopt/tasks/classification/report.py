"""The report's section for classification: its errors, how far confidence can be trusted, and doubtful labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from promptopt.runs.records import Prediction
from promptopt.runs.report.charts import Curves, curves
from promptopt.runs.report.run_page import Section

MAX_ERRORS, MAX_SUSPECTS = 12, 20
THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95)
BINS = 10


@dataclass(frozen=True)
class Mistakes:
    """Where the best prompt goes wrong on the reported split."""

    split: str
    # Each label as it is shown, in the run's order.
    names: dict[str, str]
    # By (true label, predicted label).
    counts: Counter[tuple[str, str]]
    totals: Counter[str]
    worst: list[Prediction]
    # None where the predictor gives no graded confidence.
    confidence: "Confidence | None" = None
    suspects: Sequence[Prediction] = ()

    @property
    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        """The cells off the diagonal, largest first."""
        return [(pair, count) for pair, count in self.counts.most_common() if pair[0] != pair[1]]


@dataclass(frozen=True)
class Confidence:
    """What is gained by leaving the least confident rows unanswered."""

    # Accuracy against the share of the rows that are answered, both in per cent.
    curve: Curves
    # For some thresholds: each one, the share answered and their accuracy.
    thresholds: list[tuple[float, float, float]]
    calibration_error: float


def section(
    predictions: Sequence[Prediction], training: Sequence[Prediction], words: Mapping[str, Sequence[str]]
) -> Section | None:
    if not predictions:
        return None
    mistakes, doubtful = find_mistakes(predictions, words), suspects(training)[:MAX_SUSPECTS]
    content = replace(mistakes, confidence=find_confidence(predictions), suspects=doubtful)
    return Section(Path(__file__).with_suffix(".html"), content)


def find_confidence(predictions: Sequence[Prediction]) -> Confidence | None:
    ranked = sorted(
        ((row.probabilities.get(row.prediction, 0), row.prediction == row.label) for row in predictions),
        key=lambda pair: -pair[0],
    )
    sure, right = map(np.array, zip(*ranked, strict=True))
    if len(set(sure)) < 3:
        return None
    counts, bins = np.arange(1, len(right) + 1), np.minimum(sure * BINS, BINS - 1).astype(int)
    accuracy = right.cumsum() / counts
    # The accuracy of the first few rows is mere chance.
    start = len(right) // 10
    curve = curves((100 * counts / len(right))[start:].tolist(), {"best": (100 * accuracy)[start:].tolist()})
    answered = {least: int((sure >= least).sum()) for least in THRESHOLDS}
    table = [(least, count / len(right), float(accuracy[count - 1])) for least, count in answered.items() if count]
    return Confidence(curve, table, float(np.abs(np.bincount(bins, sure - right)).sum() / len(right)))


def suspects(training: Sequence[Prediction]) -> list[Prediction]:
    """The training rows that the predictor disagrees with, those whose own label is the least likely first."""
    wrong = {tuple(row.fields.values()): row for row in training if row.prediction != row.label}.values()
    return sorted(wrong, key=lambda row: row.probabilities[row.label])


def find_mistakes(predictions: Sequence[Prediction], words: Mapping[str, Sequence[str]]) -> Mistakes:
    labels = [*words, *(label for row in predictions for label in (row.label, row.prediction))]
    wrong = [row for row in predictions if row.prediction != row.label]
    wrong.sort(key=lambda row: row.probabilities.get(row.prediction, 0), reverse=True)
    return Mistakes(
        split=predictions[0].split,
        names={label: _name(label, words.get(label, [])) for label in dict.fromkeys(labels)},
        counts=Counter((row.label, row.prediction) for row in predictions),
        totals=Counter(row.label for row in predictions),
        worst=wrong[:MAX_ERRORS],
    )


def _name(label: str, words: Sequence[str]) -> str:
    """A bare number says nothing about its class, so it gets its label word."""
    if words and re.fullmatch(r"[+-]?\d+(\.\d+)?", label) and words[0].strip() != label:
        return f"{label} ({words[0].strip()})"
    return label or "(no label)"
