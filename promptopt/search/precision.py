"""The search runs in a lower precision where that ranks prompts as fp32 does."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.model import Precision
from promptopt.prompts.prompt import Prompt
from promptopt.search.evaluator import Evaluator, Objective

PROBE_PROMPTS = 32
FEWEST_PROMPTS = 16
MIN_RANK_CORRELATION = 0.98
# Estimates themselves have a rank correlation of about 0.9 with exact scores, so they need less.
MIN_FOR_ESTIMATES = 0.9


def first_faithful(
    evaluator: Evaluator,
    objective_in: Callable[[Precision], Objective],
    precisions: Sequence[Precision],
    prompts: Sequence[Prompt],
    rows: Sequence[Example],
) -> Precision:
    """Return the first of `precisions` whose rewards for these prompts keep fp32's order, or else fp32."""
    pairs = [(prompt, row) for prompt in prompts for row in rows]

    def rewards(precision: Precision, paid: int) -> list[float]:
        objective = objective_in(precision)
        scores = evaluator.ask_once(objective.question, pairs, paid)
        return [objective.reward(each, rows) for each in np.split(scores, len(prompts))]

    exact = rewards("fp32", 0)
    least = MIN_FOR_ESTIMATES if objective_in("fp32").is_estimate else MIN_RANK_CORRELATION
    for precision in precisions if len(prompts) >= FEWEST_PROMPTS else []:
        try:
            if stats.spearmanr(exact, rewards(precision, len(pairs))).statistic >= least:
                return precision
        except RunError:  # It overflowed.
            continue
    return "fp32"
