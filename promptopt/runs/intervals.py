"""The interval of a mean score."""

import numpy as np
from scipy import stats

from promptopt.runs.records import Interval


def interval(values: np.ndarray) -> Interval:
    """Student's 95% interval for the mean. For a paired one, pass the differences."""
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)


def leads(gains: np.ndarray, errors: float) -> bool:
    """Whether the mean of some paired gains is above 0 by more than this many standard errors."""
    return bool(gains.mean() > errors * gains.std() / len(gains) ** 0.5)
