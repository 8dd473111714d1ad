"""Telling the texts that are unlike every class, by their nearest labelled row and by the head's confidence."""

import base64
from collections.abc import Sequence

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.splitting import text_key
from promptopt.heads.head import Head
from promptopt.heads.readers import unit_rows
from promptopt.runs.export import ScopeExport
from promptopt.search.sampling import balanced

KEPT_ROWS, FEWEST_ROWS = 600, 8
# The share of the labelled rows that falls below the threshold, each judged as if it were new.
REFUSED = 0.035
# What a deviation of confidence is worth, in deviations of similarity.
CONFIDENCE = 0.25


def fit_scope(head: Head, labelled: Sequence[Example], several: bool) -> ScopeExport | None:
    rows = balanced(list({text_key(row): row for row in labelled}.values()), 0)[:KEPT_ROWS]
    if len(rows) < FEWEST_ROWS:
        return None
    vectors = head.vectors(rows)
    # Sentence embeddings are compared as they are. A language model's states share one large direction.
    has_embedder = any(reader.kind == "embedding" for reader in head.readers)
    centre = np.zeros(vectors.shape[1]) if has_embedder else vectors.mean(0).round(5)
    unit = unit_rows(vectors - centre)
    points = (127 * unit / (np.abs(unit).max(1, keepdims=True) + 1e-9)).round().astype(np.int8)
    nearest = (unit @ unit_rows(points).T - 2 * np.eye(len(rows))).max(1)
    sure = special.softmax([head.held_out[text_key(row)] for row in rows], 1).max(1)
    # With several labels a row, a text may rightly have none, so confidence says nothing.
    weight = 0.0 if several else float(CONFIDENCE * nearest.std() / max(sure.std(), 0.1))
    return ScopeExport(
        points=base64.b64encode(points.tobytes()).decode(),
        centre=centre.tolist(),
        confidence_weight=weight,
        threshold=float(np.quantile(nearest + weight * sure, REFUSED, method="weibull")),
    )


def in_scope(scope: ScopeExport, vectors: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    points = np.frombuffer(base64.b64decode(scope.points), np.int8).reshape(-1, len(scope.centre))
    nearest = (unit_rows(vectors - scope.centre) @ unit_rows(points).T).max(1)
    return np.asarray(nearest + scope.confidence_weight * confidence >= scope.threshold)
