"""Fitting the early exits of a head, by which its later readers see only the rows that are in doubt."""

from dataclasses import replace

import numpy as np
from scipy import special

from promptopt.data.examples import Example
from promptopt.data.sameness import text_key
from promptopt.heads import ridge
from promptopt.heads.fitting import Fitter
from promptopt.heads.head import Exit, Head

# All the exits together may be expected to lose this much accuracy or macro-F1.
ALLOWED_LOSS = 0.005
# Fewer rows than this cannot show where an exit starts to go wrong.
FEWEST_ROWS = 64


def with_exits(head: Head, fitter: Fitter, unlabelled: list[Example]) -> Head:
    """After each reader but the last, ridge regression estimates the head's scores from the features so far."""
    if len(head.readers) < 2 or len(fitter.rows) + len(unlabelled) < FEWEST_ROWS:
        return head
    # The head has all but memorised its labelled rows, so only their held-out scores are like those of new rows.
    scores = np.vstack([*(head.held_out[text_key(row)] for row in fitter.rows), head.scores(unlabelled)])
    scores -= scores.mean(1, keepdims=True)
    wanted = special.softmax(scores, 1)
    features = [fitter.features(reader, unlabelled) for reader in head.readers[:-1]]
    ends = np.cumsum([each.shape[1] for each in features])
    # The readers' features differ in size, and one penalty serves them all.
    scales = np.concatenate([np.full(each.shape[1], each.var(0).sum() ** 0.5 + 1e-9) for each in features])
    scaled = np.hstack(features) / scales
    prior = np.hstack(head.weights[:-1]) * scales
    allowed = ALLOWED_LOSS * len(scores) / len(features)
    goes_on = np.ones(len(scores), bool)
    exits = []
    for index, end in enumerate(ends):
        fit = ridge.regress(scaled[:, :end], prior[:, :end], scores)
        confidence = special.softmax(fit.held_out, 1).max(1)
        losses = expected_losses(wanted, fit.held_out.argmax(1))
        threshold = lowest_threshold(confidence[goes_on], losses[goes_on], allowed)
        if threshold is not None:
            exits.append(Exit(np.split(fit.weights / scales[:end], ends[:index], 1), fit.bias, threshold))
            goes_on &= confidence < threshold
    return replace(head, exits=exits)


def expected_losses(probabilities: np.ndarray, said: np.ndarray) -> np.ndarray:
    """Return how much less likely each row's `said` label is than its best. A rare one counts more, as in macro-F1."""
    rows = np.arange(len(said))
    best = probabilities.argmax(1)
    rarity = 1 / (probabilities.shape[1] * probabilities.mean(0) + 1e-9)
    weights = np.maximum(1, (rarity[best] + rarity[said]) / 2)
    return np.asarray(weights * (probabilities[rows, best] - probabilities[rows, said]))


def lowest_threshold(confidence: np.ndarray, losses: np.ndarray, allowed: float) -> float | None:
    """Return the lowest confidence from which the rows' losses add up to at most `allowed`, if there is one."""
    order = np.argsort(-confidence, kind="stable")
    within = order[np.cumsum(losses[order]) <= allowed]
    return float(confidence[within[-1]]) if len(within) else None
