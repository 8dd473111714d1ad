"""`learner=reinforce` and `learner=ppo` follow the policy gradient.

Shapes: logits [..., prompts, positions, choices], actions [..., prompts, positions], rewards [..., prompts].
Prompts that share their leading indices were scored on the same examples, and form a group.
"""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.learners import Learner, standardised, z_scores
from promptopt.policy.policy import Policy, Rollout, taken
from promptopt.settings import LearnerSettings

# The adaptive KL weight (Ziegler et al. 2019) moves by at most this share a step, and this factor in all.
# Every run starts below its target, so without a floor the weight would be gone before it was needed.
KL_STEP = 0.1
KL_RANGE = 10


class PPO(Learner):
    """PPO takes several clipped steps on each batch, with a value head and a KL penalty to the starting policy."""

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
        returns = advantages + rollout.values
        # Whitening the whole batch, rather than each minibatch, lets a minibatch be a single prompt.
        advantages = z_scores(advantages.flatten()).view_as(advantages)
        losses = [
            self.descend(self._loss(rollout.select(rows), advantages[rows], returns[rows]))
            for _ in range(self.settings.epochs)
            for rows in torch.randperm(len(drift), generator=generator).to(drift.device).split(self.settings.minibatch)
        ]
        if self.settings.kl_target is not None:
            excess = drift.mean().item() / self.settings.kl_target - 1
            moved = self.kl_weight * (1 + max(-KL_STEP, min(KL_STEP, excess)))
            self.kl_weight = moved.clamp(self.settings.kl_weight / KL_RANGE, self.settings.kl_weight * KL_RANGE)
        return sum(losses) / len(losses)

    def _loss(self, batch: Rollout, advantages: Tensor, returns: Tensor) -> Tensor:
        ratios = (taken(self.policy.logits(batch).log_softmax(-1), batch.actions) - batch.log_probs).exp()
        errors = self.policy.values(batch) - returns
        policy_loss = clipped_loss(ratios, advantages, self.settings.clip_range)
        return policy_loss + self.settings.value_weight * errors.square().mean()

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"kl_weight": self.kl_weight}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        super().restore(tensors)
        self.kl_weight = tensors["kl_weight"]


class Reinforce(Learner):
    """REINFORCE takes one policy-gradient step on each batch."""

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        logits = self.policy.logits(rollout)
        shaped = self._scale(rollout, progress) * standardised(rewards.to(logits.device), len(logits))
        return self.descend(reinforce_loss(logits, rollout.actions, shaped, self.settings.entropy_bonus))


def reinforce_loss(logits: Tensor, actions: Tensor, rewards: Tensor, entropy_bonus: float) -> Tensor:
    """The loss of REINFORCE (Williams 1992) has the group's mean reward as its baseline, and an entropy bonus."""
    log_probs = logits.log_softmax(-1)
    advantages = rewards - rewards.mean(-1, keepdim=True)
    entropies = -(log_probs.exp() * log_probs).sum((-1, -2))
    return -(advantages * taken(log_probs, actions).sum(-1) + entropy_bonus * entropies).mean()


def generalized_advantages(rewards: Tensor, values: Tensor, decay: float) -> Tensor:
    """This is GAE (Schulman et al. 2016), undiscounted. All are [..., positions], and a value precedes its token."""
    next_values = torch.cat([values[..., 1:], torch.zeros_like(values[..., :1])], dim=-1)
    advantages = rewards + next_values - values
    for position in reversed(range(values.shape[-1] - 1)):
        advantages[..., position] += decay * advantages[..., position + 1]
    return advantages


def clipped_loss(ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """PPO's objective (Schulman et al. 2017) gives no credit for moving a probability past the clip range."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()
