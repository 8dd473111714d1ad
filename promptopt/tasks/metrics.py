"""Classification metrics and rewards, as pure functions of class scores [examples, classes]."""

import numpy as np

RIGHT_WEIGHT, WRONG_WEIGHT = 200.0, 180.0


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gap_rewards(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """p(right) - max p(wrong), weighted a little more when it is positive (Deng et al. 2022)."""
    probabilities = softmax(scores)
    is_right = np.eye(scores.shape[-1], dtype=bool)[truth]
    gap = (probabilities * is_right).sum(-1) - (probabilities * ~is_right).max(-1)
    return gap * np.where(gap > 0, RIGHT_WEIGHT, WRONG_WEIGHT)


def class_weights(truth: np.ndarray) -> np.ndarray:
    """A weight for each example, so that every class present counts alike and all sum to 1."""
    weights = 1 / np.bincount(truth)[truth]
    return weights / weights.sum()


def calibration_offsets(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """What to add to each class's score so that, on balanced data, none is favoured on average."""
    mean = class_weights(truth) @ scores
    return mean.mean() - mean


def accuracy(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float((predicted == truth).mean())


def macro_f1(predicted: np.ndarray, truth: np.ndarray) -> float:
    """The mean F1 of the classes that occur in either, as in scikit-learn."""
    pairs = ((predicted == label, truth == label) for label in np.union1d(predicted, truth))
    return float(np.mean([2 * (said & real).sum() / (said.sum() + real.sum()) for said, real in pairs]))
