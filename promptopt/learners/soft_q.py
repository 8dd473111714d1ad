"""Soft Q-learning, with a slowly moving target adaptor and replay of past steps."""

import copy
from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.learners.base import Learner
from promptopt.learners.losses import soft_q_loss, standardised
from promptopt.policy.interface import Policy, Rollout
from promptopt.settings import LearnerSettings
from promptopt.tensors import numbered, under, with_prefix

REPLAY_STEPS = 64


class SoftQ(Learner):
    """The learner of RLPrompt, which treats the policy's logits as soft Q-values."""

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
            losses.append(self.descend(self._loss(Rollout.stack(rollouts), shaped)))
            with torch.no_grad():
                for target, trained in zip(self.target.parameters(), self.policy.adaptor.parameters(), strict=True):
                    target.lerp_(trained, self.settings.target_rate)
        self.memory.append(newest)
        return sum(losses) / len(losses)

    def _loss(self, batch: Rollout, rewards: Tensor) -> Tensor:
        logits, target_logits = self.policy.logits(batch), self.policy.logits(batch, self.target)
        prior = self.policy.prior(batch)
        return soft_q_loss(logits, target_logits, batch.actions, rewards, prior, self.settings.replay > 0)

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
