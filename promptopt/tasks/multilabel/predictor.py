"""The predictor that gives a text every label whose probability reaches its threshold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from sklearn.metrics import f1_score

from promptopt.data.examples import JOINER, Example
from promptopt.heads.fitting import targets_of
from promptopt.heads.head import Head
from promptopt.predictor import Advance, Answer, Evaluation, Predictor, ignore
from promptopt.runs.records import Metrics, Output


@dataclass(frozen=True, eq=False)
class Tagger(Predictor):
    """The scores of its head are each label's log-odds."""

    head: Head
    # In the order of the labels.
    thresholds: Mapping[str, float]
    # In a run, the other fields of the export.
    fields: Callable[[], dict[str, Any]] = dict

    def predict(self, rows: Sequence[Example]) -> list[Answer]:
        found = special.expit(self.head.honest_scores(rows, "test"))
        return [Answer(self._given(each), dict(zip(self.thresholds, each.tolist(), strict=True))) for each in found]

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        found = special.expit(self.head.honest_scores(rows, split, advance))
        truth, given = targets_of(rows, list(self.thresholds)), found >= list(self.thresholds.values())
        # Macro-F1 is over the labels that these rows have or are given.
        options = {"labels": np.flatnonzero((truth + given).any(0)) if truth.any() else None, "zero_division": 0}
        scores = {f"{each}_f1": f1_score(truth, given, average=each, **options) for each in ("micro", "macro")}
        records = [
            Output(
                split=split,
                fields=dict(row.fields),
                reference=row.reference,
                prompt=self.prompt.text,
                prediction=JOINER.join(self._given(shares)),
                scores={"errors": float((own != said).sum())},
            )
            for row, shares, own, said in zip(rows, found, truth, given, strict=True)
        ]
        return Evaluation(self.prompt.text, split, Metrics.of(scores, len(rows)), records, reading=self.head.reading)

    def cuts(self, rows: Sequence[Example]) -> list[bool]:
        return self.head.cuts(rows)

    def vectors(self, rows: Sequence[Example]) -> np.ndarray:
        return self.head.vectors(rows)

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(probabilities - list(self.thresholds.values())).min(1))

    def load(self) -> None:
        self.head.load()

    def exported(self) -> dict[str, Any]:
        return {"thresholds": dict(self.thresholds), **self.fields()}

    def _given(self, shares: np.ndarray) -> list[str]:
        return [label for (label, least), share in zip(self.thresholds.items(), shares, strict=True) if share >= least]
