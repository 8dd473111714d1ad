"""The report's section for several labels a row: how each label does, and the rows with the most errors."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from promptopt.data.examples import JOINER
from promptopt.runs.records import Output
from promptopt.runs.report.run_page import Section

MAX_ERRORS = 12


class LabelScore(NamedTuple):
    """A score is None where it would divide by zero."""

    label: str
    rows: int
    precision: float | None
    recall: float | None
    f1: float


def section(outputs: Sequence[Output], labels: Sequence[str]) -> Section | None:
    scores = []
    for label in labels:
        wanted = {i for i, row in enumerate(outputs) if label in (row.reference or "").split(JOINER)}
        given = {i for i, row in enumerate(outputs) if label in row.prediction.split(JOINER)}
        if wanted or given:
            right = len(wanted & given)
            precision, recall = (right / len(each) if each else None for each in (given, wanted))
            scores.append(LabelScore(label, len(wanted), precision, recall, 2 * right / (len(wanted) + len(given))))
    worst = sorted((row for row in outputs if row.scores["errors"]), key=lambda row: -row.scores["errors"])
    content = (sorted(scores, key=lambda each: each.f1), worst[:MAX_ERRORS])
    return Section(Path(__file__).with_suffix(".html"), content) if outputs else None
