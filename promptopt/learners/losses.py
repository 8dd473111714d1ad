"""Losses and reward shaping, as pure functions of tensors.

Shapes: logits [..., prompts, positions, choices], actions [..., prompts, positions], rewards [..., prompts].
Prompts that share their leading indices were scored on the same examples, and form a group.
"""

import math

import torch
from torch import Tensor


def z_scores(rewards: Tensor) -> Tensor:
    """Rewards relative to their group (Deng et al. 2022)."""
    return (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, correction=0, keepdim=True) + 1e-4)


def standardised(rewards: Tensor, prompts: int) -> Tensor:
    """[prompts]: z-scores from rewards [prompts], or for each input from [prompts, inputs, groups of samples].

    An input's mean and deviation are over all its groups. Where each input has prompts of its own, there are
    `prompts * inputs` of them, in that order.
    """
    if rewards.ndim == 1:
        return z_scores(rewards)
    by_input = rewards.transpose(0, 1)
    scores = z_scores(by_input.flatten(1)).view_as(by_input).mean(-1).T
    return scores.flatten() if scores.numel() == prompts else z_scores(scores.mean(1))


def taken(values: Tensor, actions: Tensor) -> Tensor:
    return values.gather(-1, actions[..., None])[..., 0]


def one_step_residuals(advantages: Tensor, target_values: Tensor, rewards: Tensor) -> Tensor:
    """A_t - (W_{t+1} - W_t), where the value after the last token is the reward."""
    next_values = torch.cat([target_values[..., 1:], rewards[..., None]], dim=-1)
    return advantages - (next_values - target_values)


def multi_step_residuals(advantages: Tensor, target_values: Tensor, rewards: Tensor) -> Tensor:
    """The sum of A_k over k >= t, less (R - W_t)."""
    return advantages.flip(-1).cumsum(-1).flip(-1) - (rewards[..., None] - target_values)


def soft_q_loss(
    logits: Tensor,
    target_logits: Tensor,
    actions: Tensor,
    rewards: Tensor,
    prior: Tensor | None = None,
    centre: bool = False,
) -> Tensor:
    """Soft Q-learning (Guo et al. 2021): the mean of the one-step and multi-step losses.

    The best policy is proportional to exp(reward). With `prior`, the log-probabilities that the logits
    include, it is prior * exp(reward). `centre` gives each group an offset of its own, which replay needs:
    z-scores from different steps do not share a zero.
    """
    advantages = taken(logits.log_softmax(-1), actions)
    if prior is not None:
        advantages = advantages - taken(prior.expand_as(logits), actions)
    target_values = target_logits.detach().logsumexp(-1)
    residuals = torch.stack(
        [each(advantages, target_values, rewards) for each in (one_step_residuals, multi_step_residuals)]
    )
    if centre:
        residuals = residuals - residuals.mean(-2, keepdim=True)
    return residuals.square().sum(-1).mean()


def entropy(logits: Tensor) -> float:
    """In nats, as the mean over all but the last dimension."""
    log_probs = logits.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1).mean().item()


def soft_policy(prior: Tensor, values: Tensor, wanted_entropy: float) -> Tensor:
    """The log of prior * exp(beta * Q), normalised, with the inverse temperature beta that gives this entropy."""
    low, high = -5.0, 8.0  # of log(beta)
    for _ in range(16):
        middle = (low + high) / 2
        logits = prior + math.exp(middle) * values
        low, high = (middle, high) if entropy(logits) > wanted_entropy else (low, middle)
    return logits.log_softmax(-1)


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
