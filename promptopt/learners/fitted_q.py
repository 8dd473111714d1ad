"""`learner=fitted_q` fits Q-values to all the samples of a run, and trains the adaptor towards their soft policy.

It shares the form of that policy, prior * exp(beta * Q), with soft Q-learning, but has no Bellman equation.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.learners import Learner, standardised
from promptopt.policy.policy import Policy, Rollout, WordPolicy
from promptopt.settings import LearnerSettings
from promptopt.tensors import under, with_prefix

# The policy's entropy falls evenly from its prior's to this many nats a word.
LAST_ENTROPY = 1.0
# The critic describes a word by this many principal components of its embedding.
COMPONENTS = 32
# A step's samples count this much less with each later step, since the words that they met have changed.
DECAY = 0.995
KEPT_STEPS = 256
# A step's prompts share a few rows, and so share their luck. That calls for far more shrinkage than their number does.
PENALTY = 120.0
CARRY_OVER = 0.15
ITERATIONS = 12


class FittedQ(Learner):
    """At each step it refits the critic, and lowers the KL divergence from its soft policy to the adaptor's."""

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        super().__init__(policy, settings)
        assert isinstance(policy, WordPolicy)
        self.critic = Critic(policy.rows, policy.prompt.length)
        self._prior = policy.log_prior.cpu()

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        values = self.critic.learn(rollout.actions, standardised(rewards, len(rollout.actions)))
        prior = self._prior.expand_as(values)
        first = entropy(prior)
        wanted_entropy = first + progress * (min(LAST_ENTROPY, first) - first)
        target = soft_policy(prior, values, wanted_entropy).to(rollout.actions.device)
        losses = []
        for _ in range(self.settings.updates):
            log_probs = self.policy.logits(rollout).log_softmax(-1)
            losses.append(self.descend((target.exp() * (target - log_probs)).sum((-1, -2)).mean()))
        return sum(losses) / len(losses)

    def state(self) -> dict[str, Tensor]:
        return super().state() | with_prefix("critic", self.critic.state())

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        super().restore(tensors)
        self.critic.restore(under("critic", tensors))


def entropy(logits: Tensor) -> float:
    """Return the entropy in nats, as the mean over all but the last dimension."""
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1).mean().item()


def soft_policy(prior: Tensor, values: Tensor, wanted_entropy: float) -> Tensor:
    """Return the log of prior * exp(beta * Q), normalised, with the beta that gives this entropy."""
    # This is a bisection on log(beta).
    low = -5.0
    high = 8.0
    for _ in range(16):
        middle = (low + high) / 2
        logits = prior + math.exp(middle) * values
        if entropy(logits) > wanted_entropy:
            low = middle
        else:
            high = middle
    return logits.log_softmax(-1)


class Critic:
    """The critic gives each word at each position a Q-value, by ridge regression on the z-scores of past prompts.

    A prompt's value is the sum of its words'. A word's is one number of its own, plus a linear function of its
    embedding, so that each sample also says something about similar words. A part carries over to other positions.
    """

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
        # The solver is conjugate gradients, which starts from the last step's solution.
        residual = self._gradient(self._scores - self._predict(self._weights)) - PENALTY * self._weights
        direction = residual
        for _ in range(ITERATIONS):
            if (size := residual.square().sum()) < 1e-10:
                break
            curved = self._gradient(self._predict(direction)) + PENALTY * direction
            step = size / (direction * curved).sum()
            self._weights = self._weights + step * direction
            residual = residual - step * curved
            direction = residual + residual.square().sum() / size * direction
        return self._values(self._weights)

    def state(self) -> dict[str, Tensor]:
        return {"weights": self._weights, "actions": self._actions, "scores": self._scores}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self._weights = tensors["weights"]
        self._actions = tensors["actions"]
        self._scores = tensors["scores"]

    def _values(self, weights: Tensor) -> Tensor:
        own, shared = _across_positions(weights).split(list(self._features.shape), 1)
        return own + shared @ self._features.T

    def _predict(self, weights: Tensor) -> Tensor:
        """Return [steps, prompts]. Each step had rows of its own, so only the differences within one count."""
        values = self._values(weights)
        predicted = values[torch.arange(len(values)), self._actions].sum(-1)
        return predicted - predicted.mean(1, keepdim=True)

    def _gradient(self, errors: Tensor) -> Tensor:
        """This is the transpose of `_predict`, for errors that sum to 0 in each step."""
        weighted = errors * DECAY ** torch.arange(len(errors) - 1, -1, -1)[:, None]
        places = self._actions.flatten(0, 1).T
        by_word = torch.zeros(len(places), len(self._features))
        by_word.scatter_add_(1, places, weighted.flatten().expand_as(places))
        return _across_positions(torch.cat([by_word, by_word @ self._features], 1))


def _across_positions(weights: Tensor) -> Tensor:
    """This map is its own transpose."""
    return weights + CARRY_OVER * weights.sum(0)
