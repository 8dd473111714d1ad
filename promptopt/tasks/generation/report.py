"""The report's section for generated text: the best, middling and worst outputs."""

from collections.abc import Sequence
from pathlib import Path

from promptopt.runs.records import Output
from promptopt.runs.report.run_page import Section

SHOWN = 5


def section(outputs: Sequence[Output]) -> Section | None:
    if not any(each.prediction for each in outputs):
        return None
    ranked = sorted(outputs, key=lambda each: -next(iter(each.scores.values()), 0))
    starts = {"Best": 0, "Middling": (len(ranked) - SHOWN) // 2, "Worst": len(ranked) - SHOWN}
    groups = {title: ranked[start : start + SHOWN] for title, start in starts.items()}
    return Section(Path(__file__).with_suffix(".html"), groups if len(ranked) >= 3 * SHOWN else {"All": ranked})
