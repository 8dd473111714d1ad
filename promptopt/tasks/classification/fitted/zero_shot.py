"""A head without labelled rows: it starts from the labels' names, and then learns from its own surer guesses."""

from collections.abc import Mapping

import numpy as np

from promptopt.tasks.classification.fitted import ridge
from promptopt.tasks.classification.fitted.features import EMBEDDING, STATE
from promptopt.tasks.classification.rewards import softmax

PRIOR_WEIGHTS = {STATE: 0.4, EMBEDDING: 1.0}
ROUNDS, PENALTY = 4, 2.0
# With fewer rows a label than this, a head learns its own mistakes, and the names alone do better.
FEWEST_ROWS = 15
# No labels can say how sure the head should be, so its scores simply get this deviation.
DEVIATION = 1.5


def surer_half(probabilities: np.ndarray) -> list[int]:
    """Of the rows that each label is predicted for, the half with the highest probability."""
    ranked = np.argsort(-probabilities.max(1), kind="stable")
    groups = (ranked[probabilities[ranked].argmax(1) == label] for label in range(probabilities.shape[1]))
    return sorted(int(row) for group in groups for row in group[: len(group) // 2])


def zero_shot_head(views: Mapping[str, ridge.View]) -> ridge.Head:
    """From the views of the unlabelled rows."""
    features = {name: view.features for name, view in views.items()}
    priors = {name: _standardised({name: view.labels}, features).weights[name] for name, view in views.items()}
    head = _standardised({name: PRIOR_WEIGHTS[name] * each for name, each in priors.items()}, features)
    for _ in range(ROUNDS * (len(features[STATE]) >= FEWEST_ROWS * len(head.bias))):
        guesses = softmax(head.scores(features) / DEVIATION)
        kept = surer_half(guesses)
        fit = ridge.fit({name: view.take(kept) for name, view in views.items()}, guesses[kept].argmax(1), [PENALTY])
        head = _standardised(fit.head.weights, features)
    return head


def _standardised(weights: Mapping[str, np.ndarray], features: Mapping[str, np.ndarray]) -> ridge.Head:
    """The head with these weights, scaled, and with the bias under which it favours no label on these rows."""
    centred = {name: each - each.mean(0) for name, each in weights.items()}
    scores = ridge.Head(centred, np.zeros(1)).scores(features)
    scale = DEVIATION / ((scores - scores.mean(0)).std() + 1e-12)
    return ridge.Head({name: scale * each for name, each in centred.items()}, -scale * scores.mean(0))
