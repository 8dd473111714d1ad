"""What a search is given, and what is settled before its first step."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from promptopt.data.examples import Example, Splits
from promptopt.models.interface import Precision
from promptopt.policy.backbone import Backbone
from promptopt.policy.policy import Policy, Vocabulary
from promptopt.search import proposal
from promptopt.search.answers import AnswerChooser, AnswerOptions
from promptopt.search.budget import Budget
from promptopt.search.precision import PROBE_PROMPTS, first_faithful
from promptopt.search.sampling import Minibatches, balanced, generator
from promptopt.search.scorer import Scorer
from promptopt.search.state import Setup
from promptopt.settings import Settings
from promptopt.tasks.classification import Classification


@dataclass(frozen=True)
class Problem:
    settings: Settings
    splits: Splits
    # With the words that the user gave or the labels' names, uncalibrated and exact.
    task: Classification
    answers: AnswerOptions
    backbone: Backbone

    @cached_property
    def train(self) -> list[Example]:
        return balanced(self.splits.train, self.settings.seed)

    @cached_property
    def dev(self) -> list[Example]:
        return balanced(self.splits.dev, self.settings.seed)

    @cached_property
    def minibatches(self) -> Minibatches:
        return Minibatches(self.splits.train, self.settings.search.examples, self.settings.seed)

    def budget(self) -> Budget:
        return Budget(self.settings.budget, len(self.splits.labels))

    def chooser(self, budget: Budget) -> AnswerChooser:
        """A run makes up to three choices, which together take at most a seventh of a usual budget."""
        size = max(len(self.splits.labels), min(budget.nominal // 56, 512))
        return AnswerChooser(self.task, self.answers, self.train[:size], self.dev[: (size + 1) // 2])

    def scorer(self, setup: Setup, budget: Budget) -> Scorer:
        task = replace(self.task, words=setup.words, calibrate=setup.calibrate, precision=setup.precision)
        return Scorer(task, [*self.splits.train, *self.splits.dev], budget)

    def policy(self, setup: Setup, prior: Tensor | None) -> Policy:
        settings = self.settings
        allowed = self.backbone.words if settings.prompt.tokens == "words" else self.backbone.pieces
        vocabulary = Vocabulary(setup.pieces or list(allowed), prior)
        return Policy(self.backbone, vocabulary, settings.policy_lm, settings.prompt, generator(settings.seed, "init"))

    def set_up(self, budget: Budget) -> tuple[Setup, Tensor | None, Scorer]:
        """Choose the label words, the precision and the vocabulary. The tensor is the vocabulary's prior."""
        setup = self._choose_words(budget)
        setup.precision = self._choose_precision(setup, budget)
        scorer = self.scorer(setup, budget)
        if not self.settings.search.propose or self.settings.prompt.fluent:
            return setup, None, scorer
        vocabulary = self._propose(scorer)
        setup.pieces = list(vocabulary.pieces)
        return setup, vocabulary.prior, scorer

    def _propose(self, scorer: Scorer) -> Vocabulary:
        shape = (self.backbone, self.settings.prompt.length, self.settings.search.words)
        if self.task.lm.kind == "causal":
            return proposal.by_screening(scorer, self.train[: min(2 * self.minibatches.size, 24)], *shape)
        examples = self.train[: min(proposal.CLOZE_EXAMPLES, max(1, scorer.budget.nominal // 50))]
        scorer.budget.spend(len(examples))
        return proposal.by_cloze(scorer.task, examples, *shape)

    def _choose_words(self, budget: Budget) -> Setup:
        setup = Setup(words={k: list(v) for k, v in self.task.words.items()}, calibrate=all(self.answers.calibrate))
        if not self.answers.automatic and len(self.answers.calibrate) == 1:
            return setup
        # Good words depend on the prompt, and there is none yet: try none, and the likeliest for the given words.
        probes = [""]
        if self.task.lm.kind == "masked":
            vocabulary = self._propose(self.scorer(setup, budget))
            probes.append(proposal.likeliest(vocabulary))
        chooser = self.chooser(budget)
        budget.spend(chooser.cost * len(probes))
        probe, answer, _ = max(((p, *chooser.choose(p)) for p in probes), key=lambda tried: tried[2])
        words = {label: list(synonyms) for label, synonyms in answer.words.items()}
        return Setup(words=words, calibrate=answer.offsets is not None, seeded=[probe] if probe else [])

    def _choose_precision(self, setup: Setup, budget: Budget) -> Precision:
        asked, examples = self.settings.task_lm.precision, self.minibatches[0]
        if asked != "auto":
            return asked
        if self.backbone.device.type != "cuda" or 10 * PROBE_PROMPTS * len(examples) > budget.max_queries:
            return "fp32"
        prompts, _ = self.policy(setup, None).sample(PROBE_PROMPTS, generator(self.settings.seed, "precision"))
        prompts = list(dict.fromkeys(prompts))
        budget.spend(len(prompts) * len(examples))
        lower: list[Precision] = ["bf16", "tf32"] if torch.cuda.is_bf16_supported(False) else []
        return first_faithful(self.scorer(setup, budget).task, lower, prompts, examples)
