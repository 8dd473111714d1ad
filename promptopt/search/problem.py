"""What a search is given, and what is settled before its first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from promptopt.data.examples import Example, Splits
from promptopt.data.template import Template
from promptopt.learners import LEARNERS
from promptopt.models.interface import Precision
from promptopt.policy.backbone import Backbone, prompt_tokens
from promptopt.policy.policy import Policy, Vocabulary
from promptopt.policy.wording import Wording
from promptopt.search import proposal
from promptopt.search.answers import AnswerChooser, AnswerOptions
from promptopt.search.budget import Budget
from promptopt.search.precision import PROBE_PROMPTS, first_faithful
from promptopt.search.sampling import Minibatches, balanced, generator
from promptopt.search.scorer import Scorer
from promptopt.search.starting import with_own_words
from promptopt.search.state import Setup
from promptopt.settings import PromptSettings, Settings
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

    @cached_property
    def prompt(self) -> PromptSettings:
        """The prompt's settings, made long enough for the starting prompt."""
        prompt = self.settings.prompt
        needed = len(prompt_tokens(self.backbone.tokenizer, prompt.init or ""))
        return prompt.model_copy(update={"length": max(prompt.length, needed)})

    def budget(self) -> Budget:
        return Budget(self.settings.budget, len(self.splits.labels))

    def chooser(self, budget: Budget) -> AnswerChooser:
        """A run makes up to three choices, which together take at most a seventh of a usual budget."""
        size = max(len(self.splits.labels), min(budget.nominal // 56, 512))
        return AnswerChooser(self.task, self.answers, self.train[:size], self.dev[: (size + 1) // 2])

    def scorer(self, setup: Setup, budget: Budget) -> Scorer:
        task = replace(self.task, words=setup.words, calibrate=setup.calibrate, precision=setup.precision)
        return Scorer(task, [*self.splits.train, *self.splits.dev], budget)

    def laid_out(self, template: str | None) -> "Problem":
        return self if template is None else replace(self, task=replace(self.task, template=Template.parse(template)))

    def vocabulary(self, pieces: Sequence[str] | None = None, prior: Tensor | None = None) -> Vocabulary:
        """Without `pieces`, every token that the settings allow."""
        allowed = self.backbone.words if self.prompt.tokens == "words" else self.backbone.pieces
        return Vocabulary(pieces or list(allowed), prior)

    def policy(self, vocabulary: Vocabulary) -> Policy:
        settings = self.settings
        random, value_head = generator(settings.seed, "init"), LEARNERS[settings.learner.name].needs_values
        return Policy(self.backbone, vocabulary, settings.policy_lm, self.prompt, random, value_head)

    def set_up(self, budget: Budget) -> tuple[Setup, Tensor | None, Scorer]:
        """Choose the label words, the precision and the vocabulary. The tensor is the vocabulary's prior."""
        setup = self._choose_words(budget)
        setup.precision = self._choose_precision(setup, budget)
        scorer = self.scorer(setup, budget)
        own_words = self.prompt.init or self.prompt.required
        if self.prompt.fluent or not (self.settings.search.propose or own_words):
            return setup, None, scorer
        vocabulary = self._propose(scorer) if self.settings.search.propose else self.vocabulary()
        if own_words:
            vocabulary = with_own_words(vocabulary, self.backbone, self.prompt)
        setup.pieces = list(vocabulary.pieces)
        return setup, vocabulary.prior, scorer

    def _propose(self, scorer: Scorer) -> Vocabulary:
        shape = (self.backbone, self.prompt.length, self.settings.search.words)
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
            probes.append(Wording(self.prompt).enforce(proposal.likeliest(vocabulary)))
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
        prompts, _ = self.policy(self.vocabulary()).sample(PROBE_PROMPTS, generator(self.settings.seed, "precision"))
        prompts = list(dict.fromkeys(prompts))
        budget.spend(len(prompts) * len(examples))
        lower: list[Precision] = ["bf16", "tf32"] if torch.cuda.is_bf16_supported(False) else []
        return first_faithful(self.scorer(setup, budget).task, lower, prompts, examples)
