"""The best prompts against the baselines, one split at a time."""

from dataclasses import dataclass

from scipy import stats

from promptopt.runs.records import Metrics, Result
from promptopt.runs.report.charts import Axis, score_axis
from promptopt.runs.summary import Contender, baselines, gain_text, has_head, learned

MAX_OTHER_FINALISTS = 4


@dataclass(frozen=True)
class Row:
    """One prompt or baseline, with its scores and the interval of its headline score."""

    # best, finalist or baseline.
    role: str
    name: str
    prompt: str | None
    metrics: Metrics
    low: float
    high: float
    # The learned prompt's lead over it.
    gain: str
    reading: str


@dataclass(frozen=True)
class Comparison:
    """The table of one split."""

    split: str
    examples: int
    # The names of the scores, the headline first.
    names: list[str]
    rows: list[Row]
    axis: Axis


def wilson_interval(accuracy: float, examples: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays sound for few rows and for accuracies near 0 or 1."""
    if not examples:
        return 0.0, 1.0
    interval = stats.binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def comparisons(result: Result) -> list[Comparison]:
    """Test first. They share one axis, so that they can be read side by side."""
    finalists = [
        Contender("finalist", candidate.prompt, {"dev": candidate.dev})
        for candidate in result.candidates[1:]
        if candidate.dev
    ]
    contenders = [
        ("best", learned(result) if has_head(result) else Contender("learned", result.prompt, result.metrics)),
        *(("finalist", finalist) for finalist in finalists[:MAX_OTHER_FINALISTS]),
        *(("baseline", baseline) for baseline in baselines(result)),
    ]
    rows = {
        split: [_row(result, split, role, each) for role, each in contenders if split in each.scores]
        for split in ("test", "dev")
        # In generation, only the reported split has baselines.
        if split in result.metrics and (split == result.reported_split or "accuracy" in result.metrics[split].scores)
    }
    names = list(next(iter(result.metrics.values())).scores if rows else ["accuracy"])
    axis = score_axis(names[0], (end for group in rows.values() for row in group for end in (row.low, row.high)))
    return [
        Comparison(split, result.metrics[split].examples, list(result.metrics[split].scores), group, axis)
        for split, group in rows.items()
    ]


def _row(result: Result, split: str, role: str, contender: Contender) -> Row:
    metrics = contender.scores[split]
    low = high = metrics.scores[metrics.headline]
    if metrics.headline == "accuracy":
        low, high = wilson_interval(low, metrics.examples)
    elif interval := result.intervals.get(contender.key):
        low, high = interval.low, interval.high
    gain = gain_text(result, contender.key) if split == result.reported_split else ""
    return Row(
        role,
        contender.name,
        contender.prompt,
        metrics,
        low,
        high,
        gain,
        result.readings.get(contender.key, "") if role != "finalist" else "",
    )
