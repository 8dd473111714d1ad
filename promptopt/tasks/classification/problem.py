"""A classification problem, whose set-up also chooses the layout, the label words and the precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from promptopt.data.examples import Example
from promptopt.models.interface import Precision
from promptopt.policy.policy import Vocabulary
from promptopt.prompts.template import Template
from promptopt.prompts.wording import Wording
from promptopt.search import proposal
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Scorer
from promptopt.search.problem import Problem, StepRewards
from promptopt.search.sampling import LARGEST_MINIBATCH, generator
from promptopt.search.state import Setup
from promptopt.tasks.classification import cloze
from promptopt.tasks.classification.answers import AnswerChooser, AnswerOptions
from promptopt.tasks.classification.evaluation import closing_rows
from promptopt.tasks.classification.layout import choose_layout
from promptopt.tasks.classification.precision import PROBE_PROMPTS, first_faithful
from promptopt.tasks.classification.question import Classification
from promptopt.tasks.classification.rewards import accuracy
from promptopt.tasks.classification.verdict import AnswerVerdict

# A bias towards a class is easier to mend than a poor separation, so a lenient start overlooks this share of it.
FORGIVEN_BIAS = 0.7
CLOZE_SHARE = 0.04
SCREENED_ON, PROBED_ON = 16, 128


@dataclass(frozen=True)
class ClassificationProblem(Problem):
    # With the words that the user gave or the labels' names, uncalibrated and exact.
    task: Classification
    answers: AnswerOptions

    def chooser(self, budget: Budget) -> AnswerChooser:
        """A run makes up to three choices, which together take at most a seventh of a usual budget."""
        size = max(len(self.splits.labels), min(budget.nominal // 56, 512))
        return AnswerChooser(self.task, self.answers, self.train[:size], self.dev[: (size + 1) // 2])

    def scorer(self, setup: Setup, budget: Budget) -> Scorer[Classification]:
        task = replace(self.task, words=setup.words, calibrate=setup.calibrate, precision=setup.precision)
        return Scorer(task, [*self.splits.train, *self.splits.dev], budget)

    def laid_out(self, template: str | None) -> Self:
        return self if template is None else replace(self, task=replace(self.task, template=Template.parse(template)))

    def selector(self, scorer: Scorer[Classification]) -> Scorer[Classification]:
        return scorer

    def step_rewards(
        self, scorer: Scorer[Classification], scores: np.ndarray, examples: Sequence[Example], progress: float
    ) -> StepRewards:
        task, lenient = scorer.task, replace(scorer.task, objective="likelihood")
        rewards = np.array([task.reward(each, examples) for each in scores])
        if not self.settings.search.lenient_start:
            return StepRewards(rewards, rewards)
        early = np.array([lenient.reward(each, examples, FORGIVEN_BIAS) for each in scores])
        return StepRewards(rewards, progress * rewards + (1 - progress) * early)

    def merit(self, scorer: Scorer[Classification], scores: np.ndarray, examples: Sequence[Example]) -> float:
        return accuracy(scorer.task.calibrated(scores, examples).argmax(1), scorer.task.truth(examples))

    def verdict(self, selector: Scorer[Classification]) -> AnswerVerdict:
        dev = closing_rows(self.splits, self.settings.data)["dev"]
        return AnswerVerdict(selector, self.chooser(selector.budget), self.settings.prompt.init, dev)

    def likely_words(self, task: Classification, budget: Budget, count: int = PROBED_ON) -> Vocabulary:
        """Without the contrast, which favours odd words that suit only the present label words."""
        examples = self.train[: min(count, max(1, budget.nominal // 50))]
        return cloze.Cloze(task, self.backbone, budget, self.prompt.length).likely(examples, self.width())

    def _settle(self, budget: Budget) -> Setup:
        template = choose_layout(self, budget) if self.settings.search.layouts else None
        problem = self.laid_out(template)
        setup = problem._choose_words(budget)
        setup.precision, setup.template = problem._choose_precision(setup, budget), template
        return setup

    def _propose(self, scorer: Scorer[Classification], setup: Setup) -> Vocabulary:
        task, budget = scorer.task, scorer.budget
        if task.lm.kind != "masked":
            return self._screen(scorer)
        if any(len(synonyms) > 1 for synonyms in task.words.values()):  # a cloze holds only the first of them
            return self.likely_words(task, budget)
        groups = cloze.groups(self.splits.train, self.settings.seed, int(CLOZE_SHARE * budget.nominal))
        return cloze.Cloze(task, self.backbone, budget, self.prompt.length).telling(groups, self.width(cloze.WORDS))

    def _screen(self, scorer: Scorer[Classification]) -> Vocabulary:
        classes = len(self.splits.labels)
        examples = self.train[: min(classes * max(2, -(-SCREENED_ON // classes)), LARGEST_MINIBATCH)]
        # Single words are best told apart by the gap. A word's merit also counts it with the bias taken out.
        task = replace(scorer.task, objective="gap")
        screening = proposal.Screening(scorer, examples, (task, replace(task, calibrate=True)))
        suggested = proposal.for_labels(task, examples, self.backbone)
        return screening.vocabulary(self.backbone, self.prompt.length, self.width(), suggested)

    def _choose_words(self, budget: Budget) -> Setup:
        setup = Setup(words={k: list(v) for k, v in self.task.words.items()}, calibrate=all(self.answers.calibrate))
        if not self.answers.automatic and len(self.answers.calibrate) == 1:
            return setup
        # Good words depend on the prompt, and there is none yet: try none, and the likeliest for the given words.
        probes = [""]
        if self.task.lm.kind == "masked":
            vocabulary = self.likely_words(self.task, budget)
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
        on_gpu = self.backbone.device.type == "cuda" and self.task.lm.kind != "endpoint"
        if not on_gpu or 10 * PROBE_PROMPTS * len(examples) > budget.max_queries:
            return "fp32"
        prompts, _ = self.policy(self.vocabulary()).sample(PROBE_PROMPTS, generator(self.settings.seed, "precision"))
        prompts = list(dict.fromkeys(prompts))
        budget.spend(len(prompts) * len(examples))
        lower: list[Precision] = ["bf16", "tf32"] if torch.cuda.is_bf16_supported(False) else []
        return first_faithful(self.scorer(setup, budget).task, lower, prompts, examples)
