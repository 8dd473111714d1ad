"""Q-values for every word at every position, fitted by ridge regression to all the samples of a run.

A prompt's value is the sum of its words'. A word's is one number of its own, plus a linear function of its embedding,
so that each sample also says something about the words that are like its own. A part of a word's value at one position
carries over to the others.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

COMPONENTS = 32
# A step's samples count this much less with each later step, since the words that they met have changed.
DECAY, KEPT_STEPS = 0.995, 256
# A step's prompts share a few rows, and so share their luck. That calls for far more shrinkage than their number does.
PENALTY = 120.0
CARRY_OVER = 0.15
ITERATIONS = 12


class Critic:
    """It remembers each step's prompts and their z-scores."""

    def __init__(self, embeddings: Tensor, positions: int) -> None:
        """`embeddings` is [words, width]."""
        centred = (embeddings - embeddings.mean(0)).cpu().double()
        directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -min(COMPONENTS, len(centred) - 1) :]
        components = centred @ directions
        components = components / (components.std(0) + 1e-9)
        self._features = (components / components.shape[1] ** 0.5).float()
        # [positions, words + components]
        self._weights = torch.zeros(positions, sum(self._features.shape))
        self._actions = torch.zeros(0, 0, positions, dtype=torch.long)  # [steps, prompts, positions]
        self._scores = torch.zeros(0, 0)

    def learn(self, actions: Tensor, scores: Tensor) -> Tensor:
        """Add a step, and give the Q-values [positions, words]."""
        self._actions = torch.stack([*self._actions, actions.cpu()])[-KEPT_STEPS:]
        self._scores = torch.stack([*self._scores, scores.cpu()])[-KEPT_STEPS:]
        # Conjugate gradients, from the last step's solution.
        residual = self._gradient(self._scores - self._predict(self._weights)) - PENALTY * self._weights
        direction = residual
        for _ in range(ITERATIONS):
            if (size := residual.square().sum()) < 1e-10:
                break
            curved = self._gradient(self._predict(direction)) + PENALTY * direction
            step = size / (direction * curved).sum()
            self._weights, residual = self._weights + step * direction, residual - step * curved
            direction = residual + residual.square().sum() / size * direction
        return self._values(self._weights)

    def state(self) -> dict[str, Tensor]:
        return {"weights": self._weights, "actions": self._actions, "scores": self._scores}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._weights, self._actions, self._scores = tensors["weights"], tensors["actions"], tensors["scores"]

    def _values(self, weights: Tensor) -> Tensor:
        own, shared = _across_positions(weights).split(list(self._features.shape), 1)
        return own + shared @ self._features.T

    def _predict(self, weights: Tensor) -> Tensor:
        """[steps, prompts]. Each step had rows of its own, so only the differences within one count."""
        values = self._values(weights)
        predicted = values[torch.arange(len(values)), self._actions].sum(-1)
        return predicted - predicted.mean(1, keepdim=True)

    def _gradient(self, errors: Tensor) -> Tensor:
        """The transpose of `_predict`, for errors that sum to 0 in each step."""
        weighted = errors * DECAY ** torch.arange(len(errors) - 1, -1, -1)[:, None]
        places = self._actions.flatten(0, 1).T
        by_word = torch.zeros(len(places), len(self._features)).scatter_add(
            1, places, weighted.flatten().expand_as(places)
        )
        return _across_positions(torch.cat([by_word, by_word @ self._features], 1))


def _across_positions(weights: Tensor) -> Tensor:
    """This map is its own transpose."""
    return weights + CARRY_OVER * weights.sum(0)
