"""What a run's predictions show: the rows that changed, and for each kind of task, where it goes wrong."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import JOINER
from promptopt.report.charts import Curves, curves
from promptopt.runs.intervals import lead_interval
from promptopt.runs.records import Interval, Prediction

SHOWN_CHANGES = 16
SHOWN_ERRORS = 12
SHOWN_SUSPECTS = 20
SHOWN_OUTPUTS = 5
THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95)
CALIBRATION_BINS = 10

Pair = tuple[Prediction, Prediction]


@dataclass(frozen=True)
class Changes:
    """Two predictors' answers to the rows that both reported. Both are judged by the labels of the second."""

    pairs: list[Pair]

    @staticmethod
    def between(before: Sequence[Prediction], after: Sequence[Prediction]) -> "Changes":
        # One text may occur with several labels or references, so a row that agrees in those is preferred.
        by_text = {tuple(row.fields.values()): row for row in before}
        by_both = {(*row.fields.values(), row.wanted): row for row in before}
        pairs = []
        for row in after:
            if earlier := by_both.get((*row.fields.values(), row.wanted)) or by_text.get(tuple(row.fields.values())):
                pairs.append((earlier.model_copy(update={"label": row.label, "reference": row.reference}), row))
        return Changes(pairs)

    @property
    def changed(self) -> list[Pair]:
        return [(before, after) for before, after in self.pairs if before.prediction != after.prediction]

    @property
    def mended(self) -> list[Pair]:
        return [(before, after) for before, after in self.changed if after.is_right]

    @property
    def broken(self) -> list[Pair]:
        return [(before, after) for before, after in self.changed if before.is_right]

    @property
    def shown(self) -> list[Pair]:
        """As many rows that became wrong are shown as rows that became right, and then any others."""
        first = self.mended[: SHOWN_CHANGES // 2] + self.broken[: SHOWN_CHANGES // 2]
        return (first + [pair for pair in self.changed[: 2 * SHOWN_CHANGES] if pair not in first])[:SHOWN_CHANGES]

    def lead(self, headline: str) -> tuple[str, Interval | None]:
        """This gives a score that each row has, and the second predictor's paired lead in it."""
        score = headline if all(headline in row.scores for row, _ in self.pairs) else "accuracy"
        scores = [[row.scores.get(score, float(row.is_right)) for row in pair] for pair in self.pairs]
        gains = np.array([after - before for before, after in scores])
        return score, lead_interval(gains, score) if len(gains) > 2 else None


@dataclass(frozen=True)
class Confidence:
    """Accuracy against the per cent of rows answered, and both of them at some thresholds."""

    curve: Curves
    thresholds: list[tuple[float, float, float]]
    calibration_error: float


def task_section(
    kind: str, rows: Sequence[Prediction], training: Sequence[Prediction], words: Mapping[str, Sequence[str]]
) -> dict[str, object] | None:
    """The section names its template, and holds what that shows."""
    if kind == "classify" and rows:
        return _mistakes(rows, training, words)
    if kind == "multilabel" and rows:
        return _labels(rows, list(words))
    if not any(row.prediction and row.scores for row in rows):
        return None
    ranked = sorted(rows, key=lambda row: -next(iter(row.scores.values()), 0))
    starts = {"Best": 0, "Middling": (len(ranked) - SHOWN_OUTPUTS) // 2, "Worst": len(ranked) - SHOWN_OUTPUTS}
    groups = {title: ranked[start : start + SHOWN_OUTPUTS] for title, start in starts.items()}
    return {"template": "outputs.html", "groups": groups if len(ranked) >= 3 * SHOWN_OUTPUTS else {"All": ranked}}


def _mistakes(
    rows: Sequence[Prediction], training: Sequence[Prediction], words: Mapping[str, Sequence[str]]
) -> dict[str, object]:
    labels = [*words, *(label for row in rows for label in (row.wanted, row.prediction))]
    return {
        "template": "mistakes.html",
        "names": {label: _label_name(label, words.get(label, [])) for label in labels},
        "counts": Counter((row.label, row.prediction) for row in rows),
        "totals": Counter(row.label for row in rows),
        "worst": [row for row in _surest_first(rows) if not row.is_right][:SHOWN_ERRORS],
        "confidence": find_confidence(rows),
        "suspects": suspects(training)[:SHOWN_SUSPECTS],
    }


def _surest_first(predictions: Sequence[Prediction]) -> list[Prediction]:
    return sorted(predictions, key=lambda row: -row.probabilities.get(row.prediction, 0))


def suspects(training: Sequence[Prediction]) -> list[Prediction]:
    """These are the training rows that the predictor disagrees with, the least likely labels first."""
    wrong = {tuple(row.fields.values()): row for row in training if not row.is_right}
    return sorted(wrong.values(), key=lambda row: row.probabilities[row.wanted])


def find_confidence(predictions: Sequence[Prediction]) -> Confidence | None:
    """This shows what is gained by leaving the least confident rows unanswered, if confidence is graded."""
    ranked = _surest_first(predictions)
    sure = np.array([row.probabilities.get(row.prediction, 0) for row in ranked])
    right = np.array([row.is_right for row in ranked])
    if len(set(sure)) < 3:
        return None
    counts = np.arange(1, len(right) + 1)
    accuracy = right.cumsum() / counts
    bins = np.minimum(sure * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    answered = {least: int((sure >= least).sum()) for least in THRESHOLDS}
    # The accuracy of the first few rows is mere chance.
    start = len(right) // 10
    return Confidence(
        curves({"best": (100 * np.stack([counts / len(right), accuracy])[:, start:]).tolist()}),
        [(least, count / len(right), accuracy[count - 1]) for least, count in answered.items() if count],
        np.abs(np.bincount(bins, sure - right)).sum() / len(right),
    )


def _label_name(label: str, words: Sequence[str]) -> str:
    """A bare number says nothing about its class, so it gets its label word."""
    if words and re.fullmatch(r"[+-]?\d+(\.\d+)?", label) and words[0].strip() != label:
        return f"{label} ({words[0].strip()})"
    return label or "(no label)"


def _labels(outputs: Sequence[Prediction], labels: Sequence[str]) -> dict[str, object]:
    """Each label has its rows, precision, recall and F1. A score is None where it would divide by zero."""
    scores = []
    for label in labels:
        wanted = {i for i, row in enumerate(outputs) if label in row.wanted.split(JOINER)}
        given = {i for i, row in enumerate(outputs) if label in row.prediction.split(JOINER)}
        if wanted or given:
            right = len(wanted & given)
            precision, recall = (right / len(each) if each else None for each in (given, wanted))
            scores.append((label, len(wanted), precision, recall, 2 * right / (len(wanted) + len(given))))
    worst = sorted((row for row in outputs if row.scores["errors"]), key=lambda row: -row.scores["errors"])
    return {"template": "labels.html", "scores": sorted(scores, key=lambda x: x[-1]), "worst": worst[:SHOWN_ERRORS]}
