"""Searching in lower precision, where that ranks prompts as fp32 does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example
from promptopt.errors import RunError
from promptopt.models.interface import Precision
from promptopt.tasks.classification.question import Classification

PROBE_PROMPTS = 32
MIN_RANK_CORRELATION = 0.98


def first_faithful(
    task: Classification, precisions: Sequence[Precision], prompts: Sequence[str], examples: Sequence[Example]
) -> Precision:
    """The first of `precisions` whose rewards for these prompts keep fp32's order, or else fp32."""

    def ranks(precision: Precision) -> np.ndarray:
        scores = replace(task, precision=precision).score([(p, example) for p in prompts for example in examples])
        rewards = [task.reward(each, examples) for each in np.split(scores, len(prompts))]
        return np.argsort(np.argsort(rewards))

    exact = ranks("fp32")
    for precision in precisions if len(prompts) >= PROBE_PROMPTS // 2 else []:
        try:
            if np.corrcoef(exact, ranks(precision))[0, 1] >= MIN_RANK_CORRELATION:
                return precision
        except RunError:  # it overflowed
            continue
    return "fp32"
