"""The text that ends a run: its prompt, and its scores beside the baselines'."""

from dataclasses import dataclass

from promptopt.runs.formatting import MISSING, aligned, counted, duration, percent, quoted
from promptopt.runs.records import BySplit, Result

_BASELINES = {
    "init": "starting prompt",
    "manual": "manual prompt",
    "empty_tuned": "empty prompt, tuned labels",
    "empty": "empty prompt",
    "majority": "majority class",
}
_STOP_REASONS = {
    "queries": "query budget reached",
    "minutes": "time budget reached",
    "steps": "step budget reached",
    "patience": "no longer improving",
    "exhausted": "nothing new left to score",
}


@dataclass(frozen=True)
class Contender:
    """One row of a comparison. `prompt` is None where the name says it all."""

    name: str
    prompt: str | None
    scores: BySplit


def baselines(result: Result) -> list[Contender]:
    prompts = {"manual": result.manual_prompt, "init": result.init_prompt}
    return [
        Contender(name, prompts.get(key), scores)
        for key, name in _BASELINES.items()
        if (scores := result.baselines.get(key))
    ]


def why_stopped(result: Result) -> str:
    return _STOP_REASONS.get(result.stop_reason, result.stop_reason)


def run_summary(result: Result) -> str:
    """Several lines, with no newline after the last."""
    cost = (
        f"{counted(result.queries, 'query', 'queries')}, {counted(result.steps, 'step')}, "
        f"{duration(result.seconds)}. Stopped: {why_stopped(result)}."
    )
    if result.reported_split is None:
        return f"Best prompt so far: {quoted(result.prompt)}\n\nNot evaluated.\n{cost}"
    layout = "" if result.template is None else f"Template: {quoted(result.template)}\n"
    return f"Prompt: {quoted(result.prompt)}\n{layout}\n{_score_table(result)}\n\n{cost}"


def _score_table(result: Result) -> str:
    splits = [split for split in ("test", "dev") if split in result.metrics]
    rows = [[""] + [f"{split} ({counted(result.metrics[split].examples, 'row')})" for split in splits]]
    rows.append(["per cent"] + [_pair("accuracy", "macro-F1")] * len(splits))
    for contender in [Contender("learned prompt", None, result.metrics), *baselines(result)]:
        row = [contender.name if contender.prompt is None else f"{contender.name} {quoted(contender.prompt)}"]
        for metrics in map(contender.scores.get, splits):
            scores = (percent(metrics.accuracy), percent(metrics.macro_f1)) if metrics else (MISSING, MISSING)
            row.append(_pair(*scores))
        rows.append(row)
    return aligned(rows)


def _pair(accuracy: str, macro_f1: str) -> str:
    return f"{accuracy:>10}{macro_f1:>10}"
