"""Measuring generated outputs, and comparing prompts on the same inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.data.examples import Example, Splits
from promptopt.runs.records import Interval, Metrics, Output
from promptopt.search.progress import Advance
from promptopt.search.sampling import capped
from promptopt.settings import DataSettings
from promptopt.tasks.generation.question import Generation, Reward
from promptopt.tasks.interface import Pair

WINDOW = 32
# Where there is a test split, the closing evaluation takes at most this many dev rows.
DEV_ROWS = 50
_Z_95 = 1.959964


@dataclass(frozen=True)
class Measured:
    pairs: Sequence[Pair]
    outputs: Sequence[str]
    scores: dict[str, np.ndarray]

    @property
    def headline(self) -> np.ndarray:
        return next(iter(self.scores.values()))

    @property
    def metrics(self) -> Metrics:
        return Metrics.of({name: float(each.mean()) for name, each in self.scores.items()}, len(self.outputs))

    def records(self, split: str) -> list[Output]:
        return [
            Output(
                split=split,
                fields=dict(example.fields),
                reference=example.reference or None,
                prompt=prompt,
                prediction=output,
                # Perplexity belongs to all the outputs together.
                scores={name: float(each[row]) for name, each in self.scores.items() if name != "perplexity"},
            )
            for row, ((prompt, example), output) in enumerate(zip(self.pairs, self.outputs, strict=True))
        ]


def produce(task: Generation, pairs: Sequence[Pair], advance: Advance = int) -> list[str]:
    outputs: list[str] = []
    for start in range(0, len(pairs), WINDOW):
        outputs += task.outputs(pairs[start : start + WINDOW])
        advance(len(outputs) - start)
    return outputs


def measure(judge: Reward, pairs: Sequence[Pair], outputs: Sequence[str]) -> Measured:
    return Measured(pairs, outputs, judge.measure(pairs, outputs))


def dev_rows(splits: Splits, data: DataSettings) -> list[Example]:
    limit = min(DEV_ROWS, data.max_test or DEV_ROWS) if splits.test else data.max_test
    return capped(splits.dev, limit, data.seed)


def interval(values: np.ndarray) -> Interval | None:
    """Student's 95% interval for the mean. For a paired one, pass the differences."""
    freedom, z = len(values) - 1, _Z_95
    if freedom < 2:
        return None
    # Fisher's expansion of the quantile, within 1% from three degrees of freedom on.
    terms = ((z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    quantile = z + sum(term / freedom**power for power, term in enumerate(terms, 1))
    mean, margin = float(values.mean()), quantile * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Interval(mean=mean, low=mean - margin, high=mean + margin)
