"""The predictor that gives a text every label whose probability reaches its threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import special
from sklearn.metrics import f1_score

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.models.interface import TaskLM
from promptopt.predictor import Advance, Evaluation, Predictor, ignore
from promptopt.prompts.prompt import PromptSource
from promptopt.runs.export import Export
from promptopt.runs.records import Metrics, Output
from promptopt.tasks.classification.fitted.predictor import HeadClassifier, exported_head
from promptopt.tasks.multilabel.data import JOINER, labels_of


def truth_of(rows: Sequence[Example], labels: Sequence[str]) -> np.ndarray:
    """[rows, labels], of 0 and 1."""
    return np.array([[label in own for label in labels] for own in map(labels_of, rows)], float)


@dataclass(frozen=True, eq=False)
class Tagger(Predictor):
    """The scores of its head are each label's log-odds."""

    head: HeadClassifier
    thresholds: Mapping[str, float]
    # For each row of the fit, by its text, the log-odds from a head that was fitted without that row.
    held_out: Mapping[tuple[str, ...], np.ndarray] = field(default_factory=dict)

    def predict(self, rows: Sequence[Example]) -> list[dict[str, Any]]:
        columns = [f"p_{label}" for label in self.thresholds]
        return [
            {"prediction": self._given(shares), **dict(zip(columns, shares.tolist(), strict=True))}
            for shares in special.expit(self._log_odds(rows, ignore))
        ]

    def evaluate(self, rows: Sequence[Example], split: str, advance: Advance = ignore) -> Evaluation:
        known = [None if split == "test" else self.held_out.get(text_key(row)) for row in rows]
        fresh = iter(self._log_odds([row for row, own in zip(rows, known, strict=True) if own is None], advance))
        advance(sum(own is not None for own in known))
        found = special.expit([next(fresh) if own is None else own for own in known])
        truth, given = truth_of(rows, list(self.thresholds)), found >= list(self.thresholds.values())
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

    def vectors(self, rows: Sequence[Example]) -> list[np.ndarray]:
        return self.head.vectors(rows)

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(probabilities - list(self.thresholds.values())).min(1))

    def load(self) -> None:
        self.head.load()

    def exported(self) -> dict[str, Any]:
        labels = list(self.thresholds)
        words = {label: [f" {label}"] for label in labels}
        return {"labels": labels, "words": words, "head": self.head.spec, "thresholds": dict(self.thresholds)}

    def _given(self, shares: np.ndarray) -> list[str]:
        return [label for (label, least), share in zip(self.thresholds.items(), shares, strict=True) if share >= least]

    def _log_odds(self, rows: Sequence[Example], advance: Advance) -> np.ndarray:
        found = np.empty((len(rows), len(self.thresholds)))
        for start in range(0, len(rows), self.batch_rows):
            found[start : start + self.batch_rows] = self.head.scores(batch := rows[start : start + self.batch_rows])
            advance(len(batch))
        return found


def exported_tagger(export: Export, prompt: PromptSource, lm: TaskLM, device: torch.device) -> Tagger:
    return Tagger(prompt, exported_head(export, prompt, lm, device), export.thresholds or {})
