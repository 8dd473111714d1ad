"""The interval of a mean score."""

import numpy as np
from scipy import stats

from promptopt.runs.records import Interval


def interval(values: np.ndarray) -> Interval:
    """Student's 95% interval for the mean. For a paired one, pass the differences."""
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)
