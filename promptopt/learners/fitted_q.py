"""Soft Q-learning with a critic: the adaptor is trained towards the soft policy of Q-values that use every sample."""

from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.critic import Critic
from promptopt.learners.losses import entropy, soft_policy, standardised
from promptopt.policy.interface import Policy, Rollout
from promptopt.policy.word_policy import WordPolicy
from promptopt.settings import LearnerSettings
from promptopt.tensors import under, with_prefix

# The policy's entropy falls evenly from its prior's to this many nats a word.
LAST_ENTROPY = 1.0
# Its targets carry no sampling noise, so this learner takes larger steps than `learner.lr` gives the others.
RATE_GAIN = 10.0


class FittedQ(Learner):
    """`learner=sql` with `learner.critic=true`."""

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        super().__init__(policy, settings)
        assert isinstance(policy, WordPolicy)
        self.critic = Critic(policy.rows, policy.prompt.length)

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        values = self.critic.learn(rollout.actions, standardised(rewards, len(rollout.actions)))
        prior = self.policy.prior(rollout)
        assert prior is not None
        prior = prior.cpu().expand_as(values)
        first = entropy(prior)
        target = soft_policy(prior, values, first + progress * (min(LAST_ENTROPY, first) - first))
        target, losses = target.to(rollout.actions.device), []
        for _ in range(self.settings.updates):
            log_probs = self.policy.logits(rollout).log_softmax(-1)
            losses.append(self.descend((target.exp() * (target - log_probs)).sum((-1, -2)).mean()))
        return sum(losses) / len(losses)

    def set_rate(self, rate: float) -> None:
        super().set_rate(RATE_GAIN * rate)

    def state(self) -> dict[str, Tensor]:
        return super().state() | with_prefix("critic", self.critic.state())

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        super().restore(tensors)
        self.critic.restore(under("critic", tensors))
