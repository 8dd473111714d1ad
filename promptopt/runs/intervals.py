"""The 95% intervals of a mean score and of a paired lead. Neither leaves the range that the score can have."""

import math

import numpy as np
import scipy  # Its slow `stats` loads only when it is used.

from promptopt.runs.formatting import SHARES
from promptopt.runs.records import Interval, Metrics

Z = 1.959964


def highest(score: str) -> float:
    """A score lies between 0 and this. A custom reward has no bounds at all."""
    return 1 if score in SHARES else math.inf if score == "reward" else 100


def score_interval(values: np.ndarray, score: str) -> Interval:
    """This is Wilson's interval where each row is right or wrong, and otherwise Student's."""
    top = highest(score)
    if math.isinf(top):
        return _student(values, -top, top)
    if np.isin(values, (0, top)).all():
        return proportion_interval(values.mean() / top, len(values), top)
    # BERTScore is rescaled, and may fall below 0.
    return _student(values, 0 if values.min() >= 0 else -top, top)


def proportion_interval(proportion: float, rows: int, scale: float = 1) -> Interval:
    """Wilson's interval stays sound for few rows, and for a proportion of 0 or 1."""
    ends = scipy.stats.binomtest(round(proportion * rows), rows).proportion_ci(method="wilson")
    return Interval(mean=scale * proportion, low=scale * ends.low, high=scale * ends.high)


def shown_interval(metrics: Metrics, stored: Interval | None) -> Interval | None:
    """An accuracy's interval follows from the number of rows. A stored one is cut to the range of its score."""
    if metrics.headline == "accuracy" and metrics.examples:
        return proportion_interval(metrics.score, metrics.examples)
    if stored is None or metrics.headline == "reward":
        return stored
    low = max(stored.low, min(metrics.score, 0))
    return Interval(mean=metrics.score, low=low, high=min(stored.high, highest(metrics.headline)))


def lead_interval(gains: np.ndarray, score: str) -> Interval:
    """This is Bonett and Price's interval where each pair is won, lost or tied, and otherwise Student's."""
    top = highest(score)
    if len(gains) == 1:
        return Interval(mean=gains[0], low=gains[0], high=gains[0])
    if math.isinf(top) or not np.isin(gains, (-top, 0, top)).all():
        return _student(gains, -top, top)
    padded = np.append(gains, (-top, top))
    margin = Z * padded.std() / len(padded) ** 0.5
    return Interval(mean=gains.mean(), low=max(-top, padded.mean() - margin), high=min(top, padded.mean() + margin))


def _student(values: np.ndarray, bottom: float, top: float) -> Interval:
    mean = values.mean()
    if np.allclose(values, mean) and math.isfinite(top):
        # Equal values show no spread, but this fraction of all values could still lie anywhere else.
        unseen = proportion_interval(0, len(values)).high
        return Interval(mean=mean, low=mean - unseen * (mean - bottom), high=mean + unseen * (top - mean))
    margin = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return Interval(mean=mean, low=max(bottom, mean - margin), high=min(top, mean + margin))


def leads(gains: np.ndarray, errors: float) -> bool:
    """Whether the mean of some paired gains is above 0 by more than this many standard errors."""
    return bool(gains.mean() > errors * gains.std() / len(gains) ** 0.5)
