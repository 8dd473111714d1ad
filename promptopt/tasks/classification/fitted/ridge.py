"""Fitting a linear head in closed form, with every choice made by leave-one-out.

The head starts from a prior, which is how well each row matches each label's words. Ridge regression then fits what
that prior leaves unexplained of the one-hot labels. With G = (K + penalty I)^-1 for the rows' kernel K, the residual
of row i in a fit without it is (G y)_i / G_ii, so trying a penalty takes no refitting.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# This constant in the kernel gives the head a bias that the penalty hardly touches.
BIAS_WEIGHT = 100.0
# Scores are multiplied by a number in this range to become log-probabilities.
SHARPNESS = (1.0, 50.0)
# On fewer rows than this, correcting the held-out scores in full would flatter them.
CORRECTED_ROWS = 32


@dataclass(frozen=True)
class View:
    """The rows as one model sees them, and the label words in the same space."""

    features: np.ndarray  # [rows, width]
    labels: np.ndarray  # [labels, width]

    def take(self, rows: Sequence[int]) -> "View":
        return View(self.features[list(rows)], self.labels)


@dataclass(frozen=True)
class Head:
    """Log-probabilities of the labels, up to a constant, as a linear function of each view's features."""

    weights: Mapping[str, np.ndarray]  # by view, [labels, width]
    bias: np.ndarray

    def scores(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(sum(features[name] @ weights.T for name, weights in self.weights.items()) + self.bias)


@dataclass(frozen=True)
class Fit:
    """A head that has not yet been sharpened, and how it does on each row when fitted without that row."""

    head: Head
    held_out: np.ndarray  # [rows, labels], estimates of the one-hot labels
    errors: np.ndarray  # [rows], squared
    penalty: float

    def sharpness(self, truth: np.ndarray) -> float:
        """The factor under which the held-out scores are the likeliest log-probabilities.

        The labels are smoothed, or a few rows without a mistake would make the head certain.
        """
        smoothing = 1 / (len(truth) + 2)
        targets = (1 - smoothing) * np.eye(self.held_out.shape[1])[truth] + smoothing / self.held_out.shape[1]

        def loss(factor: float) -> float:
            return float(-(targets * special.log_softmax(factor * self.held_out, 1)).sum())

        return float(optimize.minimize_scalar(loss, bounds=SHARPNESS, method="bounded").x)


def fit(views: Mapping[str, View], truth: np.ndarray, penalties: Sequence[float] = PENALTIES) -> Fit:
    """`truth` holds the index of each row's label."""
    count = len(next(iter(views.values())).labels)
    return regress(views, np.eye(count)[truth] - 1 / count, penalties)


def regress(views: Mapping[str, View], targets: np.ndarray, penalties: Sequence[float] = PENALTIES) -> Fit:
    """The views count alike. The penalty, and the weight of each view's prior, minimise the held-out error."""
    spread, trusted = targets - targets.mean(0), min(1.0, len(targets) / CORRECTED_ROWS) ** 2
    means = {name: view.features.mean(0, dtype=np.float64) for name, view in views.items()}
    centred = {name: view.features - means[name] for name, view in views.items()}
    scales = {name: 1 / (len(views) * np.square(each).sum(1).mean() + 1e-12) for name, each in centred.items()}
    words = {name: view.labels - view.labels.mean(0) for name, view in views.items()}
    priors = [centred[name] @ words[name].T for name in views]
    values, vectors = np.linalg.eigh(sum(scales[name] * each @ each.T for name, each in centred.items()) + BIAS_WEIGHT)

    def solve(penalty: float) -> Fit:
        inverse = (vectors / (values.clip(0) + penalty)) @ vectors.T
        own, *of_priors = (inverse @ each / inverse.diagonal()[:, None] for each in (targets, *priors))
        # A prior that points the wrong way gets no weight.
        shares, _ = optimize.nnls(np.stack([each.ravel() for each in of_priors], 1), own.ravel())
        residuals = own - np.tensordot(shares, of_priors, 1)
        dual = residuals * inverse.diagonal()[:, None]
        weights = {
            name: scales[name] * dual.T @ centred[name] + share * words[name]
            for name, share in zip(views, shares, strict=True)
        }
        bias = BIAS_WEIGHT * dual.sum(0) - sum(weights[name] @ means[name] for name in views)
        errors = np.square(residuals).sum(1)
        # Without a row its class is a little rarer, so the head's bias moves away from the right label: on pure noise,
        # every held-out prediction would be wrong. That shift is added back, as far as the head explains nothing.
        unexplained = min(1.0, errors.mean() / (np.square(spread).sum(1).mean() + 1e-12))
        shift = trusted * unexplained * spread / max(len(targets) - 1, 1)
        return Fit(Head(weights, bias), targets - residuals + shift, errors, penalty)

    return min(map(solve, penalties), key=lambda each: each.errors.mean())
