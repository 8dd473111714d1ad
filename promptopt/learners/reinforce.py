"""REINFORCE: one policy-gradient step for each batch of prompts."""

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.losses import reinforce_loss, standardised
from promptopt.policy.interface import Rollout


class Reinforce(Learner):
    """The policy gradient, with the batch's mean reward as its baseline."""

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        logits = self.policy.logits(rollout)
        shaped = self._scale(rollout, progress) * standardised(rewards.to(logits.device), len(logits))
        return self.descend(reinforce_loss(logits, rollout.actions, shaped, self.settings.entropy_bonus))
