"""What all learners share: the optimizer over the adaptor, and saving their state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.errors import RunError
from promptopt.policy.interface import Policy, Rollout
from promptopt.settings import LearnerSettings
from promptopt.tensors import numbered, under, with_prefix

# The reward scale is multiplied by the first after a step below `learner.min_entropy`, and else by the second.
SCALE_DOWN, SCALE_UP = 0.9, 1.05
# Checkpoints of format 1 hold the scale factor under this name.
SCALE_FACTOR = "throttle"


class Learner:
    """A rule that updates the policy's adaptor. To write one, subclass this and override `update`.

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
        """All that a checkpoint must hold for the run to go on."""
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
        """This step's reward scale. It is an inverse temperature, so lowering it widens a narrow policy."""
        settings = self.settings
        change = SCALE_DOWN if rollout.entropies.mean() < settings.min_entropy else SCALE_UP
        self._scale_factor = (self._scale_factor * change).clamp(0.05, settings.max_boost)
        first, last = settings.reward_scale, settings.final_reward_scale or settings.reward_scale
        return (first + progress * (last - first)) * self._scale_factor.item()
