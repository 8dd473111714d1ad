"""REINFORCE: one policy-gradient step for each batch of prompts."""

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.losses import reinforce_loss
from promptopt.policy.policy import Rollout


class Reinforce(Learner):
    trains = True

    def update(self, rollout: Rollout, rewards: Tensor, generator: torch.Generator) -> float:
        logits = self.policy.logits(rollout)
        return self._descend(reinforce_loss(logits, rollout.actions, self._shape(rewards), self.settings.entropy_bonus))
