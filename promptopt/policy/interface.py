"""What the search and the learners need of a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Rollout:
    """A batch of sampled prompts, as the choices that made them. Each tensor starts with [prompts, positions].

    Nothing here has a graph. An update asks the policy for the logits of these states again.
    """

    actions: Tensor  # indices into the logits
    log_probs: Tensor
    entropies: Tensor
    values: Tensor  # of the state before each token
    # Whatever the policy needs to compute its logits again.
    states: Mapping[str, Tensor]

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Rollout":
        """The inverse of `tensors`."""
        rest = dict(tensors)
        return Rollout(rest.pop("actions"), rest.pop("log_probs"), rest.pop("entropies"), rest.pop("values"), rest)

    @staticmethod
    def sampled(logits: Tensor, actions: Tensor, values: Tensor, states: Mapping[str, Tensor]) -> "Rollout":
        log_probs = logits.log_softmax(-1)
        taken, entropies = log_probs.gather(-1, actions[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)
        return Rollout(actions, taken, entropies, values, states)

    def tensors(self) -> dict[str, Tensor]:
        own = {"actions": self.actions, "log_probs": self.log_probs, "entropies": self.entropies, "values": self.values}
        return {**self.states, **own}

    def select(self, prompts: Tensor) -> "Rollout":
        return Rollout.of({name: tensor[prompts] for name, tensor in self.tensors().items()})

    @staticmethod
    def stack(rollouts: Sequence["Rollout"], dim: int = 0) -> "Rollout":
        tensors = [each.tensors() for each in rollouts]
        return Rollout.of({name: torch.stack([each[name] for each in tensors], dim) for name in tensors[0]})


def gumbel_noise(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    """Adding it to logits and taking the maximum samples their softmax. Without a generator it is 0, which is greedy.

    It is drawn on the CPU, so a seed gives the same prompts on every device.
    """
    noise = torch.zeros(*shape)
    return noise if generator is None else -noise.exponential_(generator=generator).clamp_(min=1e-20).log()


class Policy(Protocol):
    """A distribution over prompts, whose `adaptor` is the only thing that a run trains."""

    @property
    def adaptor(self) -> nn.Module: ...

    def sample(
        self, count: int, generator: torch.Generator | None, inputs: Sequence[str] = ()
    ) -> tuple[list[str], Rollout]:
        """The texts of `count` prompts, and how they came about. Without a generator, decoding is greedy.

        With `inputs`, the policy reads each and writes `count` prompts for it, in the order [count, inputs].
        """

    def logits(self, rollout: Rollout, adaptor: nn.Module | None = None) -> Tensor:
        """[..., positions, choices]: the logits in a rollout's states, under the adaptor or a copy of it."""

    def prior(self, rollout: Rollout) -> Tensor | None:
        """The fixed log-probabilities that the logits include, in a shape that broadcasts against them."""

    def values(self, rollout: Rollout) -> Tensor:
        """[..., positions]: the reward expected from each state on, with a graph."""

    def constants(self) -> dict[str, Tensor]:
        """What a checkpoint needs, beside the adaptor, to build this policy again."""


class PerInputPolicy(Policy, Protocol):
    """A policy that can be kept as it is now, and exported, so that it writes a prompt for each input in use."""

    def weights(self) -> dict[str, Tensor]:
        """A copy of all that `with_weights` needs to write as this policy does now."""

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self: ...

    def exported(self) -> dict[str, Any]:
        """The `policy` field of the export of a run that writes a prompt for each input."""
