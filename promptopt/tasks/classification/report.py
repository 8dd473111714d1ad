"""The report's section for classification: the confusion matrix and the most confident errors."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptopt.runs.records import Prediction
from promptopt.runs.report.run_page import Section

MAX_ERRORS = 12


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

    @property
    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        """The cells off the diagonal, largest first."""
        return [(pair, count) for pair, count in self.counts.most_common() if pair[0] != pair[1]]


def section(predictions: Sequence[Prediction], words: Mapping[str, Sequence[str]]) -> Section | None:
    return Section(Path(__file__).with_suffix(".html"), find_mistakes(predictions, words)) if predictions else None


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
