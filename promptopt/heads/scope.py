"""Telling the texts that are unlike every class, by their nearest labelled row and by the head's confidence."""

import base64
from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.sameness import text_key
from promptopt.heads.head import Head
from promptopt.heads.readers import unit_rows
from promptopt.runs.export import ScopeExport
from promptopt.search.sampling import balanced

KEPT_ROWS = 600
FEWEST_ROWS = 8
# The share of the labelled rows that falls below the threshold, each judged as if it were new.
REFUSED = 0.035
OFF_TOPIC = 0.05
# What a deviation of confidence is worth, in deviations of similarity.
CONFIDENCE = 0.25
# The threshold may be the score of a labelled row, which must be in scope however a CPU rounds.
ROUNDING = 1e-5


def on_topic(head: Head, labelled: Sequence[Example], unlabelled: Sequence[Example]) -> list[Example]:
    """Return the unlabelled rows that are about as near to the labelled ones as those are to each other."""
    scope = fit_scope(head, labelled, by_confidence=False, refused=OFF_TOPIC) if unlabelled else None
    if scope is None:
        return list(unlabelled)
    return list(compress(unlabelled, in_scope(scope, head.vectors(unlabelled), np.zeros(len(unlabelled)))))


def fit_scope(
    head: Head, labelled: Sequence[Example], by_confidence: bool, refused: float = REFUSED
) -> ScopeExport | None:
    """`labelled` holds no copies, which would be each other's nearest rows."""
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
    weight = float(CONFIDENCE * nearest.std() / max(sure.std(), 0.1)) if by_confidence else 0.0
    return ScopeExport(
        points=base64.b64encode(points.tobytes()).decode(),
        centre=centre.tolist(),
        confidence_weight=weight,
        threshold=float(np.quantile(nearest + weight * sure, refused, method="weibull")),
    )


def in_scope(scope: ScopeExport, vectors: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    points = np.frombuffer(base64.b64decode(scope.points), np.int8).reshape(-1, len(scope.centre))
    nearest = (unit_rows(vectors - scope.centre) @ unit_rows(points).T).max(1)
    return np.asarray(nearest + scope.confidence_weight * confidence >= scope.threshold - ROUNDING)
