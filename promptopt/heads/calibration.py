"""From a head's held-out estimates to probabilities, for one label a row or several."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

# Estimates are multiplied by a number in this range to become log-probabilities.
SHARPNESS = (1.0, 50.0)
# Ridge regression shrinks a rare label's estimates most, so they are divided by this power of their deviation.
RESCALING = 0.25
THRESHOLDS = np.linspace(0.9, 0.05, 35)


class Calibration(NamedTuple):
    """Scores are `slopes * estimates + shift`."""

    slopes: np.ndarray | float
    shift: np.ndarray | float
    threshold: float = 0.5


def log_loss(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Of each row. The targets are smoothed, or a few rows without a mistake would make a head certain."""
    smoothing = 1 / (len(targets) + 2)
    smoothed = (1 - smoothing) * targets + smoothing / targets.shape[1]
    return np.asarray(-(smoothed * special.log_softmax(scores, 1)).sum(1))


def sharpness(held_out: np.ndarray, targets: np.ndarray) -> float:
    """The factor under which the estimates are the likeliest log-probabilities."""
    return float(optimize.minimize_scalar(lambda x: log_loss(x * held_out, targets).sum(), bounds=SHARPNESS).x)


def for_one_label(held_out: np.ndarray, targets: np.ndarray, metric: str) -> Calibration:
    """Ridge regression neglects rare classes. The shift lifts them as far as the metric gains.

    Unless the metric is one of accuracy and macro-F1, it is their sum.
    """
    factor = sharpness(held_out, targets)
    rarity = -np.log(targets.sum(0).clip(1))

    def score(shift: np.ndarray) -> float:
        given = np.eye(targets.shape[1])[(factor * held_out + shift).argmax(1)]
        found = {"accuracy": _f1(targets, given, None), "macro_f1": _f1(targets, given, 0)}
        return found.get(metric, sum(found.values()))

    return Calibration(factor, max((share * (rarity - rarity.mean()) for share in (0.0, 0.5, 1.0, 1.5)), key=score))


def for_several_labels(held_out: np.ndarray, targets: np.ndarray, metric: str) -> Calibration:
    """Platt scaling, and the threshold with the best F1."""
    from sklearn.linear_model import LogisticRegression

    scale = (held_out.std(0) + 1e-3) ** -RESCALING
    # The two added points keep it finite where the estimates make no mistake.
    scores = np.append(held_out * scale, [scale.mean(), 0])
    wanted = np.append(targets, [0, 1])
    platt = LogisticRegression(C=1e3).fit(scores[:, None], wanted)
    slopes = platt.coef_.item() * scale
    shift = platt.intercept_.item()
    found = special.expit(slopes * held_out + shift)
    axis = 0 if metric == "macro_f1" else None
    return Calibration(slopes, shift, round(float(max(THRESHOLDS, key=lambda x: _f1(targets, found >= x, axis))), 3))


def _f1(truth: np.ndarray, given: np.ndarray, axis: int | None) -> float:
    return float(np.mean(2 * (truth * given).sum(axis) / np.maximum((truth + given).sum(axis), 1)))
