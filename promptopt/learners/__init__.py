"""A learner updates the adaptor from detached rewards. This file has what all learners share."""

import math
from collections.abc import Mapping
from pkgutil import resolve_name

import torch
from torch import Tensor

from promptopt import user_code
from promptopt.errors import RunError, UserError
from promptopt.policy.policy import Policy, Rollout
from promptopt.settings import LearnerSettings
from promptopt.tensors import numbered, under, with_prefix

LEARNERS = {
    "fitted_q": "promptopt.learners.fitted_q:FittedQ",
    "sql": "promptopt.learners.soft_q:SoftQ",
    "reinforce": "promptopt.learners.policy_gradient:Reinforce",
    "ppo": "promptopt.learners.policy_gradient:PPO",
    "random": "promptopt.learners:Learner",
}
# The reward scale is multiplied by the first after a step below `learner.min_entropy`, and else by the second.
SCALE_DOWN = 0.9
SCALE_UP = 1.05
# Checkpoints hold the scale factor under this name.
SCALE_FACTOR = "throttle"


class Learner:
    """A learner is a rule that updates the policy's adaptor. To write one, subclass this and override `update`.

    This class itself never updates, which makes it the `random` control.
    """

    # Whether the policy needs a value head.
    needs_values = False

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        self.policy = policy
        self.settings = settings
        self.optimizer = torch.optim.Adam(policy.adaptor.parameters(), lr=settings.lr)
        self._scale_factor = torch.tensor(1.0)

    @property
    def trains(self) -> bool:
        return type(self).update is not Learner.update

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float | None:
        """Learn from one step's prompts, and return the loss.

        `rewards` are raw: [prompts], or [prompts, inputs, groups of samples] where outputs are generated.
        `progress` runs from 0 at the budget's start to 1 at the last step.
        """
        return None

    def descend(self, loss: Tensor) -> float:
        """Take one clipped gradient step on the adaptor."""
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.adaptor.parameters(), self.settings.clip)
        if not norm.isfinite():
            raise RunError("The adaptor's gradient is not finite. Lower learner.lr or learner.reward_scale.")
        self.optimizer.step()
        return loss.item()

    def set_rate(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate

    def state(self) -> dict[str, Tensor]:
        """Return all that a checkpoint must hold for the run to go on."""
        tensors = with_prefix("adaptor", self.policy.adaptor.state_dict()) | {SCALE_FACTOR: self._scale_factor}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= with_prefix(f"optimizer.{index}", moments)
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.policy.adaptor.load_state_dict(under("adaptor", tensors))
        self._scale_factor = tensors[SCALE_FACTOR]
        moments = dict(enumerate(numbered("optimizer", tensors)))
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})

    def _scale(self, rollout: Rollout, progress: float) -> float:
        """Return this step's reward scale. It is an inverse temperature, so lowering it widens a narrow policy."""
        settings = self.settings
        change = SCALE_DOWN if rollout.entropies.mean() < settings.min_entropy else SCALE_UP
        self._scale_factor = (self._scale_factor * change).clamp(0.05, settings.max_boost)
        first = settings.reward_scale
        last = settings.final_reward_scale or first
        return (first + progress * (last - first)) * self._scale_factor.item()


def learner_class(name: str) -> type[Learner]:
    """Find one of our learners, or the user's own as `file.py:Class`."""
    found = resolve_name(LEARNERS[name]) if name in LEARNERS else user_code.find("learner.name", name, "class")
    if not (isinstance(found, type) and issubclass(found, Learner)):
        raise UserError(f"learner.name={name} must be a subclass of promptopt.Learner.")
    return found


def learning_rate(settings: LearnerSettings, progress: float, plateaus: int) -> float:
    """`progress` runs from 0 at the first step to 1 at the last. `plateaus` counts the reward's stalls so far."""
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "plateau": 0.5**plateaus,
    }
    return settings.lr * factors[settings.schedule]


def z_scores(rewards: Tensor) -> Tensor:
    """Standardise rewards within each group of prompts that were scored on the same rows (Deng et al. 2022)."""
    return (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, correction=0, keepdim=True) + 1e-4)


def standardised(rewards: Tensor, prompts: int) -> Tensor:
    """Return z-scores [prompts] from rewards [prompts], or for each input from [prompts, inputs, groups of samples].

    An input's mean and deviation are over all its groups. Where each input has prompts of its own, there are
    `prompts * inputs` of them, in that order.
    """
    if rewards.ndim == 1:
        return z_scores(rewards)
    by_input = rewards.transpose(0, 1)
    scores = z_scores(by_input.flatten(1)).view_as(by_input).mean(-1).T
    return scores.flatten() if scores.numel() == prompts else z_scores(scores.mean(1))
