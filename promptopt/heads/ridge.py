"""Fitting linear heads in closed form, with every choice made by leave-one-out.

A reader's head starts from its prior, and ridge regression fits what that leaves unexplained of the targets. With S
the matrix that turns targets into fitted values, the residual of row i in a fit without it is (y - Sy)_i / (1 - S_ii),
so trying a penalty takes no refitting. The readers' heads are then added up with weights (Breiman 1996).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
# A constant feature of this size gives the head a bias that the penalty hardly touches.
BIAS_FEATURE = 10.0
# How strongly the readers' weights are drawn towards the expected ones.
PULL = 4.0


@dataclass(frozen=True)
class Fit:
    """One reader's estimates of the targets, and each row's estimate from a fit without that row."""

    weights: np.ndarray  # [labels, width]
    bias: np.ndarray
    held_out: np.ndarray  # [rows, labels]
    penalty: float


def regress(
    features: np.ndarray, prior: np.ndarray, targets: np.ndarray, penalties: Sequence[float] = PENALTIES
) -> Fit:
    """The penalty, and the weight of the `prior` [labels, width], minimise the held-out error."""
    mean = features.mean(0, dtype=np.float64)
    prior = prior - prior.mean(0)
    centred = features - mean
    scale = (np.square(centred).sum(1).mean() + 1e-12) ** -0.5
    basis, values = _spectrum(np.hstack([scale * centred, np.full((len(centred), 1), BIAS_FEATURE)]))
    squares = np.square(basis)
    guessed = centred @ prior.T

    def solve(penalty: float) -> tuple[np.ndarray, np.ndarray, float, float]:
        kept = values / (values + penalty)
        left = (1 - squares @ kept).clip(1e-9)[:, None]
        own, of_prior = ((each - basis @ (kept[:, None] * (basis.T @ each))) / left for each in (targets, guessed))
        # A prior that points the wrong way gets no weight.
        share = max(0.0, float((own * of_prior).sum() / (np.square(of_prior).sum() + 1e-12)))
        return own - share * of_prior, left, share, penalty

    residuals, left, share, penalty = min(map(solve, penalties), key=lambda each: np.square(each[0]).sum())
    dual = residuals * left / penalty
    weights = scale**2 * dual.T @ centred + share * prior
    return Fit(weights, BIAS_FEATURE**2 * dual.sum(0) - weights @ mean, targets - residuals, penalty)


def stacking_weights(fits: Sequence[Fit], targets: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For the fits' deviations from the mean target. None is negative, and few rows leave them near `expected`."""
    if len(fits) == 1:
        return np.ones(1)
    mean = targets.mean(0)
    pull = PULL**0.5 * np.eye(len(fits))
    columns = np.stack([(each.held_out - mean).ravel() for each in fits], 1)
    wanted = np.concatenate([(targets - mean).ravel(), pull @ expected])
    weights, _ = optimize.nnls(np.vstack([columns, pull]), wanted)
    return np.asarray(weights if weights.any() else expected)


def _spectrum(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kernel's eigenvectors [rows, rank] and eigenvalues. With more rows than features, from the primal."""
    if len(features) <= features.shape[1]:
        values, basis = np.linalg.eigh(features @ features.T)
        return basis, values.clip(0)
    values, directions = np.linalg.eigh(features.T @ features)
    kept = values > 1e-10 * values[-1]
    return features @ (directions[:, kept] / values[kept] ** 0.5), values[kept]
