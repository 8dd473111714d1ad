"""The table of `eval`. On another task LM it also shows what the run itself scored, which makes it a transfer table."""

from collections.abc import Sequence
from typing import NamedTuple

from promptopt.runs.formatting import aligned, quoted, score_name, score_text
from promptopt.runs.records import Interval, Metrics, Result
from promptopt.runs.summary import baselines, learned


class Line(NamedTuple):
    """One prompt's scores on one task LM."""

    name: str
    split: str
    metrics: Metrics
    interval: Interval | None
    reading: str
    task_lm: str
    refitted: bool = False


def stored_lines(result: Result, task_lm: str, split: str) -> list[Line]:
    """The run's own prompt and its baselines."""
    return [
        Line(
            quoted(result.prompt) if each.key == "learned" else each.title,
            split,
            each.scores[split],
            result.intervals.get(each.key),
            result.readings.get(each.key, ""),
            task_lm,
        )
        for each in [learned(result), *baselines(result)]
        if split in each.scores
    ]


def eval_table(lines: Sequence[Line]) -> str:
    """A column that would say nothing is left out."""
    names, headline = list(lines[-1].metrics.scores), lines[-1].metrics.headline
    like = max(abs(line.metrics.scores[headline]) for line in lines)

    def spread(line: Line) -> str:
        ends = (line.interval.low, line.interval.high) if line.interval else ()
        return " to ".join(score_text(headline, end, like) for end in ends)

    is_transfer = len({line.task_lm for line in lines}) > 1
    columns = {
        "task LM": [line.task_lm if is_transfer else "" for line in lines],
        "prompt": [line.name for line in lines],
        "split": [line.split for line in lines],
        "examples": [str(line.metrics.examples) for line in lines],
        **{
            score_name(name): [score_text(name, line.metrics.scores.get(name), like) for line in lines]
            for name in names
        },
        "95% interval": list(map(spread, lines)),
        "read with": [line.reading for line in lines],
        "refitted": ["yes" if line.refitted else "no" if is_transfer else "" for line in lines],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    left = [at for at, title in enumerate(shown) if title in ("task LM", "prompt", "split", "read with", "refitted")]
    return aligned([list(shown), *map(list, zip(*shown.values(), strict=True))], left)
