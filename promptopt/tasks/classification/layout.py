"""Choosing where the prompt and the answer stand, by trying a few likely prompts in each layout."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from promptopt.prompts.layouts import layouts
from promptopt.search import proposal
from promptopt.search.budget import Budget
from promptopt.search.evaluator import Scorer
from promptopt.search.sampling import generator
from promptopt.tasks.classification.answers import AnswerChooser

if TYPE_CHECKING:
    from promptopt.tasks.classification.problem import ClassificationProblem

PROBES, BEST_PROBES = 8, 3


def choose_layout(problem: "ClassificationProblem", budget: Budget) -> str:
    """The best template. Each takes about a twentieth of the budget, and ties go to the user's own."""
    templates = [each.text() for each in layouts(problem.task.template, problem.task.lm.kind != "masked")]
    return max(templates, key=lambda template: _merit(problem.laid_out(template), budget))


def _merit(problem: "ClassificationProblem", budget: Budget) -> float:
    task, settings, classes = problem.task, problem.settings, len(problem.splits.labels)
    size = max(classes, min(budget.nominal // 240, 128))
    train, dev = problem.train[:size], problem.dev[:size]
    if task.lm.kind == "masked":
        vocabulary = problem.likely_words(task, budget, size)
    else:
        vocabulary = proposal.by_suggestion(proposal.for_labels(task, train, problem.backbone), problem.width())
    probes, _ = problem.policy(vocabulary).sample(PROBES, generator(settings.seed, "layout"))
    chooser = AnswerChooser(task, problem.answers, train, dev)
    budget.spend(chooser.cost)
    answer, _ = chooser.choose(probes[0])
    task = replace(task, words=answer.words, calibrate=answer.offsets is not None)
    # Automatic words are fitted on train, so the probes are judged on dev.
    rewards = Scorer(task, dev, budget).rewards(probes, dev)
    return float(np.sort(rewards)[-BEST_PROBES:].mean())
