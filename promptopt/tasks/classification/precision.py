"""Searching in lower precision, where that ranks prompts as fp32 does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.interface import Precision
from promptopt.prompts.prompt import Prompt
from promptopt.search.evaluator import Evaluator, Reward
from promptopt.tasks.classification.question import LabelScores

PROBE_PROMPTS, FEWEST_PROMPTS = 32, 16
# Estimates themselves have a rank correlation of about 0.9 with exact scores, so they need less.
MIN_RANK_CORRELATION, MIN_FOR_ESTIMATES = 0.98, 0.9


def first_faithful(
    evaluator: Evaluator,
    question: LabelScores,
    reward: Reward,
    precisions: Sequence[Precision],
    prompts: Sequence[Prompt],
    rows: Sequence[Example],
) -> Precision:
    """The first of `precisions` whose rewards for these prompts keep fp32's order, or else fp32."""
    pairs = [(prompt, row) for prompt in prompts for row in rows]

    def rewards(precision: Precision, paid: int) -> list[float]:
        scores = evaluator.ask_once(replace(question, precision=precision), pairs, paid)
        return [reward(each, rows) for each in np.split(scores, len(prompts))]

    exact, least = rewards("fp32", 0), MIN_FOR_ESTIMATES if question.estimate else MIN_RANK_CORRELATION
    for precision in precisions if len(prompts) >= FEWEST_PROMPTS else []:
        try:
            if stats.spearmanr(exact, rewards(precision, len(pairs))).statistic >= least:
                return precision
        except RunError:  # It overflowed.
            continue
    return "fp32"
