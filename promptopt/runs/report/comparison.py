"""The best prompts against the baselines, one split at a time."""

import math
from dataclasses import dataclass

from promptopt.runs.records import Metrics, Result
from promptopt.runs.report.charts import Axis, accuracy_axis
from promptopt.runs.summary import Contender, baselines

MAX_OTHER_FINALISTS = 4
_Z_95 = 1.959964


@dataclass(frozen=True)
class Row:
    # best, finalist or baseline.
    role: str
    name: str
    prompt: str | None
    metrics: Metrics
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    split: str
    examples: int
    rows: list[Row]
    axis: Axis


def wilson_interval(accuracy: float, examples: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays sound for few rows and for accuracies near 0 or 1."""
    if not examples:
        return 0.0, 1.0
    weight = _Z_95**2 / examples
    centre = (accuracy + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4) / (1 + weight)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def comparisons(result: Result) -> list[Comparison]:
    """Test first. They share one axis, so that they can be read side by side."""
    finalists = [
        Contender("finalist", candidate.prompt, {"dev": candidate.dev})
        for candidate in result.candidates[1:]
        if candidate.dev
    ]
    contenders = [
        ("best", Contender("learned", result.prompt, result.metrics)),
        *(("finalist", finalist) for finalist in finalists[:MAX_OTHER_FINALISTS]),
        *(("baseline", baseline) for baseline in baselines(result)),
    ]
    rows = {
        split: [_row(role, each, each.scores[split]) for role, each in contenders if split in each.scores]
        for split in ("test", "dev")
        if split in result.metrics
    }
    axis = accuracy_axis(end for group in rows.values() for row in group for end in (row.low, row.high))
    return [Comparison(split, result.metrics[split].examples, group, axis) for split, group in rows.items()]


def _row(role: str, contender: Contender, metrics: Metrics) -> Row:
    low, high = wilson_interval(metrics.accuracy, metrics.examples)
    return Row(role, contender.name, contender.prompt, metrics, low, high)
