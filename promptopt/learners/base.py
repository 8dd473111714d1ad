"""What all learners share: the optimizer over the adaptor, and saving their state."""

from collections.abc import Mapping

import torch
from torch import Tensor

from promptopt.errors import RunError
from promptopt.policy.policy import Policy, Rollout
from promptopt.settings import LearnerSettings

# The reward scale changes by these factors at a step below and above the entropy floor.
BRAKE, RELEASE = 0.9, 1.05


class Learner:
    """As it stands, this is the `random` control: it never updates, so prompts come from the prior."""

    trains = False
    needs_values = False

    def __init__(self, policy: Policy, settings: LearnerSettings) -> None:
        self.policy = policy
        self.settings = settings
        self.optimizer = torch.optim.Adam(policy.adaptor.parameters(), lr=settings.lr)
        self.throttle = torch.tensor(1.0)

    def update(self, rollout: Rollout, rewards: Tensor, progress: float, generator: torch.Generator) -> float | None:
        """Learn from the rollout's raw rewards, in either shape that `standardised` takes, and return the loss.

        `progress` runs from 0 at the budget's start to 1 at the last step.
        """
        return None

    def set_rate(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate

    def state(self) -> dict[str, Tensor]:
        tensors = with_prefix("adaptor", self.policy.adaptor.state_dict()) | {"throttle": self.throttle}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= with_prefix(f"optimizer.{index}", moments)
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.policy.adaptor.load_state_dict(under("adaptor", tensors))
        self.throttle = tensors["throttle"]
        moments = dict(enumerate(numbered("optimizer", tensors)))
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})

    def _scale(self, rollout: Rollout, progress: float) -> float:
        """This step's reward scale. It is an inverse temperature, so lowering it widens a narrow policy."""
        narrow = rollout.entropies.mean() < self.settings.min_entropy
        self.throttle = (self.throttle * (BRAKE if narrow else RELEASE)).clamp(0.05, self.settings.max_boost)
        first = self.settings.reward_scale
        return (first + progress * ((self.settings.final_reward_scale or first) - first)) * self.throttle.item()

    def _descend(self, loss: Tensor) -> float:
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.adaptor.parameters(), self.settings.clip)
        if not norm.isfinite():
            raise RunError("The adaptor's gradient is not finite. Lower learner.lr or learner.reward_scale.")
        self.optimizer.step()
        return loss.item()


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def numbered(prefix: str, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The groups `prefix.0`, `prefix.1` and so on."""
    groups: list[dict[str, Tensor]] = []
    while group := under(f"{prefix}.{len(groups)}", tensors):
        groups.append(group)
    return groups
