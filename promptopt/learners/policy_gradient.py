"""The policy-gradient learners, REINFORCE and PPO.

Shapes: logits [..., prompts, positions, choices], actions [..., prompts, positions], rewards [..., prompts].
Prompts that share their leading indices were scored on the same examples, and form a group.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from promptopt.learners import Learner, standardised, z_scores
from promptopt.policy.policy import Policy, Rollout, taken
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


class Reinforce(Learner):
    """The policy gradient, with the batch's mean reward as its baseline."""

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        logits = self.policy.logits(rollout)
        shaped = self._scale(rollout, progress) * standardised(rewards.to(logits.device), len(logits))
        return self.descend(reinforce_loss(logits, rollout.actions, shaped, self.settings.entropy_bonus))


def reinforce_loss(logits: Tensor, actions: Tensor, rewards: Tensor, entropy_bonus: float) -> Tensor:
    """REINFORCE (Williams 1992), with the group's mean reward as the baseline, and an entropy bonus."""
    log_probs = logits.log_softmax(-1)
    advantages = rewards - rewards.mean(-1, keepdim=True)
    entropies = -(log_probs.exp() * log_probs).sum((-1, -2))
    return -(advantages * taken(log_probs, actions).sum(-1) + entropy_bonus * entropies).mean()


def generalized_advantages(rewards: Tensor, values: Tensor, decay: float) -> Tensor:
    """GAE (Schulman et al. 2016), undiscounted. All are [..., positions], and a value precedes its token."""
    next_values = torch.cat([values[..., 1:], torch.zeros_like(values[..., :1])], dim=-1)
    advantages = rewards + next_values - values
    for position in reversed(range(values.shape[-1] - 1)):
        advantages[..., position] += decay * advantages[..., position + 1]
    return advantages


def whitened(advantages: Tensor) -> Tensor:
    return z_scores(advantages.flatten()).view_as(advantages)


def clipped_loss(ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's objective (Schulman et al. 2017): no credit for moving a probability past the clip range."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()
