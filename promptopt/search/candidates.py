"""What the search samples at each step, and what it chooses among in the end."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from promptopt.data.examples import Example
from promptopt.policy.policy import Policy, Rollout
from promptopt.prompts.prompt import PromptSource
from promptopt.search.problem import Problem
from promptopt.search.sampling import generator
from promptopt.search.state import History
from promptopt.search.successive_halving import Standing
from promptopt.settings import SearchSettings


class Candidates:
    """The prompts of a run that learns one prompt for all inputs."""

    def __init__(self, problem: Problem, policy: Policy, history: History, settings: SearchSettings, seed: int) -> None:
        self.problem, self.policy, self.history, self.settings, self.seed = problem, policy, history, settings, seed

    def sample(self, rows: Sequence[Example], random: torch.Generator) -> tuple[list[str], Rollout]:
        """Unless prompts are shared, each row gets its own."""
        return self.policy.sample(self.settings.prompts * (1 if self.settings.shared else len(rows)), random)

    def rivals(self) -> list[str]:
        """Prompts that the policy did not write. They are scored in this step, and the learner never sees them."""
        return []

    def greedy(self) -> PromptSource:
        return self.problem.prompt(self.policy.sample(1, None)[0][0])

    def named(self, text: str) -> PromptSource:
        """The candidate that the history stores under this text."""
        return self.problem.prompt(text)

    def entrants(self) -> list[PromptSource]:
        """Those of successive halving, best guess first. Fresh samples matter when there were few steps or none."""
        fresh, _ = self.policy.sample(self.settings.prompts, generator(self.seed, "race"))
        ranking, init = self.history.ranking(), [self.problem.init.text] if self.problem.init else []
        texts = [*ranking[:1], self.greedy().text, *init, *self.problem.setup.seeded, *ranking, *fresh]
        return [self.named(text) for text in dict.fromkeys(texts)]

    def by_steps(self, count: int | None) -> list[Standing]:
        """The sampled prompts that did best in their steps."""
        evaluator, question = self.problem.context.evaluator, self.problem.objective.question
        return [
            Standing(prompt, self.history.tallies[prompt.text].estimate, len(evaluator.known(question, prompt)[0]))
            for prompt in map(self.problem.prompt, self.history.ranking(count))
        ]

    def unranked(self, count: int | None) -> list[Standing]:
        """The best guess at the result before any selection."""
        return self.by_steps(count) or [Standing(self.greedy(), 0.0, 0)]

    def listed(self, standings: Sequence[Standing]) -> list[Standing]:
        """The prompts that the result lists."""
        return list(standings)

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        return None
