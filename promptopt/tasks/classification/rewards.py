"""Classification metrics and rewards, as pure functions of class scores [examples, classes]."""

import numpy as np

RIGHT_WEIGHT, WRONG_WEIGHT = 200.0, 180.0
# Scores are multiplied by this for the Brier reward, which then follows accuracy more closely.
SHARPNESS = 1.5
# The share of an example's distance from its class's mean scores that counts towards its likelihood.
SCATTER = 0.5
# A class counts as at most this far behind the best, so that one wild score cannot outweigh all others.
LARGEST_DEFICIT = 20.0


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores.astype(np.float64) - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gap_rewards(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """p(right) - max p(wrong), weighted a little more when it is positive (Deng et al. 2022)."""
    probabilities = softmax(scores)
    is_right = np.eye(scores.shape[-1], dtype=bool)[truth]
    gap = (probabilities * is_right).sum(-1) - (probabilities * ~is_right).max(-1)
    return gap * np.where(gap > 0, RIGHT_WEIGHT, WRONG_WEIGHT)


def brier_rewards(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """100 times one less the squared error of the probabilities (Brier 1950), from -100 to 100."""
    errors = softmax(SHARPNESS * scores) - np.eye(scores.shape[-1])[truth]
    return 100 * (1 - np.square(errors).sum(-1))


def likelihood_rewards(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The right class's log-probability, on a scale where a tie of all classes earns 0 and certainty 100.

    Unlike the others, it still tells prompts apart when all of them favour one class. Scores are first drawn towards
    their class's mean, which a few examples estimate far better than they do the scatter around it.
    """
    scores = np.maximum(scores - scores.max(-1, keepdims=True), -LARGEST_DEFICIT)
    classes, own = np.unique(truth, return_inverse=True)
    means = np.stack([scores[truth == each].mean(0) for each in classes])[own]
    right = softmax(means + SCATTER * (scores - means))[np.arange(len(truth)), truth]
    return 100 * (1 + np.log(right) / np.log(scores.shape[-1]))


REWARDS = {"gap": gap_rewards, "brier": brier_rewards, "likelihood": likelihood_rewards}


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
