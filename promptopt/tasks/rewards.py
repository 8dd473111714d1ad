"""Classification rewards, as pure functions of label scores [rows, labels] and of the true labels' indices."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from promptopt import user_code
from promptopt.data.examples import Example
from promptopt.errors import RunError, UserError

RIGHT_WEIGHT = 200.0
WRONG_WEIGHT = 180.0
# Scores are multiplied by this for the Brier reward, which then follows accuracy more closely.
SHARPNESS = 1.5
# This fraction of a row's distance from its class's mean scores counts towards its likelihood.
SCATTER = 0.5
# A class counts as at most this far behind the best, so that one wild score cannot outweigh all others.
LARGEST_DEFICIT = 20.0
# The limits of the factor that turns calibrated scores into log-odds.
SLOPES = (0.25, 8.0)
RewardFunction = Callable[[np.ndarray, np.ndarray], float]


def softmax(scores: np.ndarray) -> np.ndarray:
    return np.asarray(special.softmax(scores.astype(np.float64), -1))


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
    their class's mean, which a few rows estimate far better than they do the scatter around it.
    """
    scores = np.maximum(scores - scores.max(-1, keepdims=True), -LARGEST_DEFICIT)
    classes, own = np.unique(truth, return_inverse=True)
    means = np.stack([scores[truth == each].mean(0) for each in classes])[own]
    right = softmax(means + SCATTER * (scores - means))[np.arange(len(truth)), truth]
    return 100 * (1 + np.log(right) / np.log(scores.shape[-1]))


ROW_REWARDS = {"gap": gap_rewards, "brier": brier_rewards, "likelihood": likelihood_rewards}


def balanced_reward(name: str) -> RewardFunction:
    """The mean of one of the rewards above, with every class weighted alike."""
    return lambda scores, truth: float(class_weights(truth) @ ROW_REWARDS[name](scores, truth))


def own_reward(name: str) -> RewardFunction:
    """The user's `f(scores, labels)`, with its answer checked."""
    function = user_code.find("task.reward", name)

    def checked(scores: np.ndarray, truth: np.ndarray) -> float:
        with user_code.explained(f"The reward {name}, called as f(scores, labels), raised"):
            given = function(scores, truth)
        if not isinstance(reward := given.tolist() if hasattr(given, "tolist") else given, int | float):
            raise UserError(f"The reward {name} returned {given!r:.80}. It must return one number for the prompt.")
        if not math.isfinite(reward):
            raise RunError(f"The reward {name} gave {reward}. Return a low number for a prompt that fails.")
        return float(reward)

    return checked


@dataclass(frozen=True)
class LabelReward:
    """The `Reward` of a prompt's label scores. It first takes out the fraction `unbiased` of the prompt's bias.

    While searching, the bias is measured on the very rows that the prompt is judged on.
    """

    function: RewardFunction
    labels: Sequence[str]
    unbiased: float = 0.0

    def __call__(self, scores: np.ndarray, rows: Sequence[Example]) -> float:
        return self.function(self.calibrated(scores, rows), truth_of(rows, self.labels))

    def calibrated(self, scores: np.ndarray, rows: Sequence[Example]) -> np.ndarray:
        return scores + self.unbiased * calibration_offsets(scores, truth_of(rows, self.labels))


def truth_of(rows: Sequence[Example], labels: Iterable[str]) -> np.ndarray:
    index = {label: i for i, label in enumerate(labels)}
    return np.array([index[row.label] for row in rows], dtype=np.int64)


def class_weights(truth: np.ndarray) -> np.ndarray:
    """A weight for each row, so that every class present counts alike and all sum to 1."""
    weights = 1 / np.bincount(truth)[truth]
    return weights / weights.sum()


def calibration_offsets(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """What to add to each class's score so that, on balanced data, none is favoured on average."""
    mean = class_weights(truth) @ scores
    return mean.mean() - mean


def prior_offsets(scores: np.ndarray, truth: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """What to add to calibrated scores where the classes have these priors. Weaker scores get more."""
    weights = class_weights(truth) * priors[truth]
    prior = np.log(priors) - np.log(priors).mean()

    def loss(slope: float) -> float:
        return float(-weights @ special.log_softmax(slope * scores + prior, 1)[np.arange(len(truth)), truth])

    return np.asarray(prior / optimize.minimize_scalar(loss, bounds=SLOPES).x)
