"""A search in which the policy reads each input. The candidates are then adaptors, from several points of the run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.learners.base import under, with_prefix
from promptopt.policy.policy import Policy, Rollout
from promptopt.runs.checkpoints import Checkpoint
from promptopt.search.evaluator import Scorer
from promptopt.search.loop import Search
from promptopt.search.problem import Problem
from promptopt.search.successive_halving import Standing
from promptopt.tasks.generation.question import Generation
from promptopt.tasks.interface import Pair

# Beside the newest and the best on dev, at most this many adaptors are kept, evenly spread over the run.
SNAPSHOTS = 4


def candidate_name(step: int) -> str:
    return f"(the adaptor of step {step})"


@dataclass(frozen=True)
class ByAdaptor:
    """The task, where an adaptor's name stands for the prompt that it writes. Any other prompt is itself."""

    task: Generation
    slots: Sequence[str]
    snapshots: dict[int, Policy] = field(default_factory=dict)

    def policy(self, candidate: str) -> Policy | None:
        return next((policy for step, policy in self.snapshots.items() if candidate_name(step) == candidate), None)

    def pairs(self, candidate: str, examples: Sequence[Example]) -> list[Pair]:
        policy = self.policy(candidate)
        prompts = policy.write([each.text(self.slots) for each in examples]) if policy else [candidate] * len(examples)
        return list(zip(prompts, examples, strict=True))

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        # The scorer asks for each candidate's examples together, so this keeps their order.
        wanted = {name: [e for other, e in pairs if other == name] for name in dict.fromkeys(n for n, _ in pairs)}
        return self.task.score([pair for name, examples in wanted.items() for pair in self.pairs(name, examples)])

    def reward(self, scores: np.ndarray, examples: Sequence[Example]) -> float:
        return self.task.reward(scores, examples)


class PerInputSearch(Search):
    selector: Scorer[ByAdaptor]

    def __init__(self, problem: Problem, checkpoint: Checkpoint | None = None) -> None:
        super().__init__(problem, checkpoint)
        self._snapshots = self.selector.task.snapshots
        saved = under("snapshots", checkpoint.tensors) if checkpoint else {}
        for step in sorted({int(name.partition(".")[0]) for name in saved}):
            self._snapshots[step] = self.policy.with_weights(under(str(step), saved))

    def standings(self, count: int | None) -> list[Standing]:
        known = super().standings(count) if self._raced or self.history.validated else []
        return known or [Standing(self._greedy(), self.history.trend, 0)]

    def checkpoint(self) -> Checkpoint:
        saved = super().checkpoint()
        tensors = dict(saved.tensors)
        for step, policy in self._snapshots.items():
            tensors |= with_prefix(f"snapshots.{step}", policy.weights())
        return Checkpoint(saved.state, tensors)

    def _sample(self, examples: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        self._greedy()
        texts = [example.text(self.selector.task.slots) for example in examples]
        return self.policy.sample(self.settings.search.prompts, random, texts)

    def _entrants(self) -> list[str]:
        init = self.settings.prompt.init
        newest, older = self._greedy(), map(candidate_name, sorted(self._snapshots, reverse=True))
        return list(dict.fromkeys([newest, *older, *([] if init is None else [init])]))

    def _greedy(self) -> str:
        """Keep the adaptor as it is now, and drop those that are no longer needed."""
        step, stride, validated = self.history.step, self.settings.search.validate_every, self.history.validated
        while step // stride >= SNAPSHOTS:
            stride *= 2
        best = max(validated, key=validated.__getitem__, default=None)
        for old in [old for old in self._snapshots if old % stride and candidate_name(old) != best]:
            del self._snapshots[old]
        self._snapshots[step] = self.policy.with_weights(self.policy.weights())
        return candidate_name(step)
