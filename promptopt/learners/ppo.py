"""Proximal policy optimisation, held near the starting policy by a KL penalty."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.losses import clipped_loss, generalized_advantages, standardised, taken, whitened
from promptopt.policy.interface import Policy, Rollout
from promptopt.settings import LearnerSettings

# The adaptive KL weight (Ziegler et al. 2019) moves by at most this share a step, and this factor in all.
# Every run starts below its target, so without a floor the weight would be gone before it was needed.
KL_STEP, KL_RANGE = 0.1, 10


@dataclass(frozen=True)
class Targets:
    """What one batch's updates aim at."""

    advantages: Tensor  # [prompts, positions]
    returns: Tensor


class PPO(Learner):
    """Several clipped policy-gradient steps on each batch, with a learned value of each state."""

    needs_values = True

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        super().__init__(policy, settings)
        # The seed fixes the starting adaptor, so checkpoints need not hold it.
        self.start = copy.deepcopy(policy.adaptor).requires_grad_(False)
        self.kl_weight = torch.tensor(settings.kl_weight)

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        start_log_probs = taken(self.policy.logits(rollout, self.start).log_softmax(-1), rollout.actions)
        drift = rollout.log_probs - start_log_probs  # its mean estimates the KL divergence a token
        token_rewards = -self.kl_weight.item() * drift
        token_rewards[:, -1] += self._scale(rollout, progress) * standardised(rewards.to(drift.device), len(drift))
        advantages = generalized_advantages(token_rewards, rollout.values, self.settings.gae_lambda)
        # Whitening the whole batch, rather than each minibatch, lets a minibatch be a single prompt.
        targets = Targets(whitened(advantages), advantages + rollout.values)
        losses = [
            self.descend(self._loss(rollout, targets, rows.to(drift.device)))
            for _ in range(self.settings.epochs)
            for rows in torch.randperm(len(drift), generator=generator).split(self.settings.minibatch)
        ]
        if self.settings.kl_target is not None:
            excess = drift.mean().item() / self.settings.kl_target - 1
            moved, given = self.kl_weight * (1 + max(-KL_STEP, min(KL_STEP, excess))), self.settings.kl_weight
            self.kl_weight = moved.clamp(given / KL_RANGE, given * KL_RANGE)
        return sum(losses) / len(losses)

    def _loss(self, rollout: Rollout, targets: Targets, rows: Tensor) -> Tensor:
        batch = rollout.select(rows)
        ratios = (taken(self.policy.logits(batch).log_softmax(-1), batch.actions) - batch.log_probs).exp()
        errors = self.policy.values(batch) - targets.returns[rows]
        policy_loss = clipped_loss(ratios, targets.advantages[rows], self.settings.clip_range)
        return policy_loss + self.settings.value_weight * errors.square().mean()

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"kl_weight": self.kl_weight}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        super().restore(tensors)
        self.kl_weight = tensors["kl_weight"]
