"""What a search is given, and what is settled before its first step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from promptopt.data.examples import Example, Splits
from promptopt.learners import LEARNERS
from promptopt.models.interface import Usage
from promptopt.policy.backbone import Backbone, prompt_tokens
from promptopt.policy.policy import Policy, Vocabulary
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Scorer
from promptopt.search.sampling import Minibatches, balanced, generator
from promptopt.search.starting import with_own_words
from promptopt.search.state import Setup
from promptopt.settings import PromptSettings, Settings

SCREENED_WORDS = 48


class StepRewards(NamedTuple):
    """Both are in a shape that `Learner.update` takes."""

    ranked: np.ndarray
    # What the learner sees, which may be more lenient early in a run.
    taught: np.ndarray


class Verdict(Protocol):
    """The last choice of a run, between the search's winner and the starting prompt."""

    # The most queries that `decide` takes.
    cost: int

    def decide(self, winner: str) -> str: ...


@dataclass(frozen=True)
class Problem(ABC):
    """All that differs between kinds of task is behind the abstract methods."""

    settings: Settings
    splits: Splits
    backbone: Backbone
    usage: Usage = field(default_factory=Usage, kw_only=True)

    @cached_property
    def train(self) -> list[Example]:
        return balanced(self.splits.train, self.settings.seed)

    @cached_property
    def dev(self) -> list[Example]:
        return balanced(self.splits.dev, self.settings.seed)

    @cached_property
    def minibatches(self) -> Minibatches:
        return Minibatches(self.splits.train, self.settings.search.examples, self.settings.seed)

    @cached_property
    def prompt(self) -> PromptSettings:
        """The prompt's settings, made long enough for the starting prompt."""
        prompt = self.settings.prompt
        needed = len(prompt_tokens(self.backbone.tokenizer, prompt.init or ""))
        return prompt.model_copy(update={"length": max(prompt.length, needed)})

    @property
    def first_heat(self) -> int:
        """The fewest examples that the race judges a prompt on."""
        return 2 * min(self.minibatches.size, 24)

    def width(self, automatic: int = SCREENED_WORDS) -> int:
        """The words that a proposal keeps for each position."""
        return automatic if self.settings.search.words == "auto" else self.settings.search.words

    def budget(self) -> Budget:
        return Budget(self.settings.budget, len(self.splits.labels), self.usage)

    def vocabulary(self, pieces: Sequence[str] | None = None, prior: Tensor | None = None) -> Vocabulary:
        """Without `pieces`, every token that the settings allow."""
        allowed = self.backbone.words if self.prompt.tokens == "words" else self.backbone.pieces
        return Vocabulary(pieces or list(allowed), prior)

    def policy(self, vocabulary: Vocabulary) -> Policy:
        settings = self.settings
        random, value_head = generator(settings.seed, "init"), LEARNERS[settings.learner.name].needs_values
        return Policy(self.backbone, vocabulary, settings.policy_lm, self.prompt, random, value_head)

    def set_up(self, budget: Budget) -> tuple[Setup, Tensor | None, Scorer[Any]]:
        """Make the choices that precede the first step. The tensor is the vocabulary's prior."""
        setup = self._settle(budget)
        problem = self.laid_out(setup.template)
        scorer, prompt = problem.scorer(setup, budget), self.prompt
        proposing = self.settings.search.propose and not prompt.fluent
        vocabulary = problem._propose(scorer, setup) if proposing else self.vocabulary()
        if (prompt.init or prompt.required) and not prompt.fluent:
            vocabulary = with_own_words(vocabulary, self.backbone, prompt)
        setup.pieces = list(vocabulary.pieces)
        return setup, vocabulary.prior, scorer

    def laid_out(self, template: str | None) -> Self:
        return self

    @abstractmethod
    def scorer(self, setup: Setup, budget: Budget) -> Scorer[Any]: ...

    @abstractmethod
    def selector(self, scorer: Scorer[Any]) -> Scorer[Any]:
        """The scorer that ranks the finalists."""

    @abstractmethod
    def step_rewards(
        self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example], progress: float
    ) -> StepRewards:
        """From a step's records [prompts, examples, width]."""

    @abstractmethod
    def merit(self, scorer: Scorer[Any], scores: np.ndarray, examples: Sequence[Example]) -> float:
        """What ranks the validated prompts, where there is no race."""

    @abstractmethod
    def verdict(self, selector: Scorer[Any]) -> Verdict: ...

    @abstractmethod
    def _settle(self, budget: Budget) -> Setup:
        """Every choice but the vocabulary."""

    @abstractmethod
    def _propose(self, scorer: Scorer[Any], setup: Setup) -> Vocabulary:
        """It may add to the seeded prompts of `setup`."""
