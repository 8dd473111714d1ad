"""Measuring finished prompts, in full precision. Nothing here counts as a query or changes the choice."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.runs.records import Metrics
from promptopt.search.progress import Advance
from promptopt.search.sampling import capped
from promptopt.settings import DataSettings
from promptopt.tasks.classification.answers import Answer
from promptopt.tasks.classification.question import Classification
from promptopt.tasks.classification.rewards import accuracy, macro_f1, softmax

WINDOW = 512
# Beside the reported split, the closing evaluation takes at most this many rows of the others.
OTHER_ROWS = 500


def probabilities(
    task: Classification, prompt: str, answer: Answer, examples: Sequence[Example], advance: Advance = int
) -> np.ndarray:
    """[examples, classes]. `advance` is told of each group of rows as it is done."""
    task = replace(task, words=answer.words, precision="fp32")
    found = np.empty((len(examples), len(answer.words)))
    # Rows of like length pack into fewer, larger rectangles.
    order = sorted(range(len(examples)), key=lambda i: sum(map(len, examples[i].fields.values())))
    for start in range(0, len(order), WINDOW):
        rows = order[start : start + WINDOW]
        found[rows] = softmax(answer.adjust(task.score([(prompt, examples[i]) for i in rows])))
        advance(len(rows))
    return found


def measure(predicted: np.ndarray, truth: np.ndarray) -> Metrics:
    return Metrics.of({"accuracy": accuracy(predicted, truth), "macro_f1": macro_f1(predicted, truth)}, len(truth))


def closing_rows(splits: Splits, data: DataSettings) -> dict[str, list[Example]]:
    other = min(OTHER_ROWS, data.max_test or OTHER_ROWS)
    return {
        "train": capped(splits.train, other, data.seed),
        "dev": capped(splits.dev, other if splits.test else data.max_test, data.seed),
        **({"test": list(splits.test)} if splits.test else {}),
    }
