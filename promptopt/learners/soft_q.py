"""`learner=sql` is soft Q-learning, with a slowly moving target adaptor and replay of past steps.

Shapes: logits [..., prompts, positions, choices], actions [..., prompts, positions], rewards [..., prompts].
Prompts that share their leading indices were scored on the same examples, and form a group.
"""

import copy
from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.learners import Learner, standardised
from promptopt.policy.policy import Policy, Rollout, taken
from promptopt.settings import LearnerSettings
from promptopt.tensors import numbered, under, with_prefix

REPLAY_STEPS = 64


class SoftQ(Learner):
    """This is the learner of RLPrompt, which treats the policy's logits as soft Q-values."""

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        super().__init__(policy, settings)
        self.target = copy.deepcopy(policy.adaptor).requires_grad_(False)
        self.memory: deque[tuple[Rollout, Tensor]] = deque(maxlen=REPLAY_STEPS if settings.replay else 0)

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float:
        newest = (rollout, standardised(rewards.to(rollout.actions.device), len(rollout.actions)))
        scale = self._scale(rollout, progress)
        losses = []
        for _ in range(self.settings.updates):
            drawn = torch.randperm(len(self.memory), generator=generator)[: self.settings.replay].tolist()
            rollouts, scores = zip(newest, *(self.memory[i] for i in drawn), strict=True)
            shaped = scale * torch.stack(scores) + self.settings.reward_shift
            batch = Rollout.stack(rollouts)
            logits = self.policy.logits(batch)
            target_logits = self.policy.logits(batch, self.target)
            centre = self.settings.replay > 0
            loss = soft_q_loss(logits, target_logits, batch.actions, shaped, self.policy.prior(batch), centre)
            losses.append(self.descend(loss))
            with torch.no_grad():
                for target, trained in zip(self.target.parameters(), self.policy.adaptor.parameters(), strict=True):
                    target.lerp_(trained, self.settings.target_rate)
        self.memory.append(newest)
        return sum(losses) / len(losses)

    def state(self) -> dict[str, Tensor]:
        tensors = super().state() | with_prefix("target", self.target.state_dict())
        for index, (rollout, rewards) in enumerate(self.memory):
            tensors |= with_prefix(f"replay.{index}", {**rollout.tensors(), "rewards": rewards})
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        super().restore(tensors)
        self.target.load_state_dict(under("target", tensors))
        self.memory.clear()
        device = next(self.target.parameters()).device
        for group in numbered("replay", tensors):
            saved = {name: tensor.to(device) for name, tensor in group.items()}
            rewards = saved.pop("rewards")
            self.memory.append((Rollout.of(saved), rewards))


def soft_q_loss(
    logits: Tensor,
    target_logits: Tensor,
    actions: Tensor,
    rewards: Tensor,
    prior: Tensor | None = None,
    centre: bool = False,
) -> Tensor:
    """The loss of soft Q-learning (Guo et al. 2021) is the mean of the one-step and multi-step losses.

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


def one_step_residuals(advantages: Tensor, target_values: Tensor, rewards: Tensor) -> Tensor:
    """Return A_t - (W_{t+1} - W_t), where the value after the last token is the reward."""
    next_values = torch.cat([target_values[..., 1:], rewards[..., None]], dim=-1)
    return advantages - (next_values - target_values)


def multi_step_residuals(advantages: Tensor, target_values: Tensor, rewards: Tensor) -> Tensor:
    """Return the sum of A_k over k >= t, less (R - W_t)."""
    return advantages.flip(-1).cumsum(-1).flip(-1) - (rewards[..., None] - target_values)
