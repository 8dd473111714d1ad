"""REINFORCE: one policy-gradient step for each batch of prompts."""

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.losses import reinforce_loss, standardised
from promptopt.policy.policy import Rollout


class Reinforce(Learner):
    trains = True

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        logits = self.policy.logits(rollout)
        shaped = self._scale(rollout, progress) * standardised(rewards.to(logits.device), len(logits))
        return self._descend(reinforce_loss(logits, rollout.actions, shaped, self.settings.entropy_bonus))
