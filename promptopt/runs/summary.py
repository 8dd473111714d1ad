"""The text that ends a run: its prompt, and its scores beside the baselines'."""

from collections.abc import Mapping
from dataclasses import dataclass

from promptopt.runs.formatting import (
    LABEL_SCORES,
    SHARES,
    aligned,
    counted,
    decimals,
    duration,
    percent,
    quoted,
    score_name,
    score_text,
    visible,
)
from promptopt.runs.records import BySplit, Interval, Result

LONGEST_IN_A_TABLE = 48
_BASELINES = {
    "teacher": "teacher",
    "plain": "learned prompt alone",
    "plain_empty": "empty prompt alone",
    "init": "starting prompt",
    "manual": "manual prompt",
    "empty_tuned": "empty prompt, tuned",
    "empty": "empty prompt",
    "random": "random prompts",
    "majority": "majority class",
}
_STOP_REASONS = {
    "queries": "query budget reached",
    "minutes": "time budget reached",
    "tokens": "token budget reached",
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
    key: str = "learned"

    @property
    def title(self) -> str:
        return (
            self.name
            if self.prompt is None or len(self.prompt) > LONGEST_IN_A_TABLE
            else f"{self.name} {quoted(self.prompt)}"
        )


def has_head(result: Result) -> bool:
    return "head" in result.readings.get("learned", "")


def learned(result: Result) -> Contender:
    return Contender("classifier" if has_head(result) else "learned prompt", None, result.metrics)


def baselines(result: Result) -> list[Contender]:
    prompts = {"manual": result.manual_prompt, "init": result.init_prompt}
    # A head may keep the user's own prompt while the run exports another.
    hidden = [key for key in result.duplicates if prompts.get(key) in (None, result.prompt)]
    names = _BASELINES if result.steps else _BASELINES | {"plain": "prompt alone"}
    return [
        Contender(name, prompts.get(key), scores, key)
        for key, name in names.items()
        if (scores := result.baselines.get(key)) and key not in hidden
    ]


def why_stopped(result: Result) -> str:
    return _STOP_REASONS.get(result.stop_reason, result.stop_reason)


def run_summary(result: Result) -> str:
    """Several lines, with no newline after the last."""
    cost = (
        f"{counted(result.queries, 'query', 'queries')}, {counted(result.steps, 'step')}, "
        f"{duration(result.waited_seconds or result.seconds)}. Stopped: {why_stopped(result)}."
    )
    if result.tokens is not None:
        cost += f"\n{counted(result.tokens, 'token')}, and {result.evaluation_tokens or 0:,} more for the evaluation."
    if result.reported_split is None and result.stop_reason != "interrupted":
        return "\n".join([f"Prompt: {quoted(result.prompt)}", "", "No measured score.", *result.notes, cost])
    if result.reported_split is None:
        return f"Best prompt so far: {quoted(result.prompt)}\n\nNot evaluated.\n{cost}"
    layout = "" if result.template is None else f"Template: {quoted(result.template)}\n"
    title = "A prompt for each input, such as" if result.per_input else "Prompt:"
    classified = "accuracy" in result.metrics[result.reported_split].scores
    added = (
        [f"The learned text adds {points(result.prompt_gain, 'accuracy')} points when it is used alone."]
        if result.prompt_gain
        else []
    )
    table = _score_table(result) if classified else _output_table(result, result.reported_split)
    return "\n".join(
        [
            f"{title} {quoted(result.prompt)}",
            layout,
            table,
            "",
            *judge_lines(result.judges),
            *added,
            *result.notes,
            cost,
        ]
    )


def judge_lines(judges: Mapping[str, str | float]) -> list[str]:
    return [
        f"That judge's held-out accuracy is {percent(each)}%."
        if isinstance(each, float)
        else f"{name.capitalize()} is judged by {visible(each)}."
        for name, each in judges.items()
    ]


def gain_text(result: Result, key: str) -> str:
    """The learned prompt's lead over a baseline, with its paired 95% interval."""
    gain = result.gains.get(key)
    return points(gain, result.metrics[result.reported_split or "dev"].headline) if gain else ""


def points(gain: Interval, score: str) -> str:
    """A gain and its interval, all with the same decimals."""
    mean, low, high = ((100 if score in SHARES else 1) * each for each in (gain.mean, gain.low, gain.high))
    places = decimals(score, [low, high])
    return "{} ({} to {})".format(*(f"{each:+z.{places}f}" for each in (mean, low, high)))


def _output_table(result: Result, split: str) -> str:
    own = result.metrics[split]
    rows = [[f"{split} ({counted(own.examples, 'row')})", *map(score_name, own.scores)]]
    rows[0].append(f"lead in {score_name(own.headline)} (95%)" if result.gains else "")
    for each in [learned(result), *baselines(result)]:
        scores = each.scores[split].scores if split in each.scores else {}
        texts = [score_text(name, scores.get(name), own.scores[name]) for name in own.scores]
        rows.append([each.title, *texts, gain_text(result, each.key)])
    return aligned(rows)


def _score_table(result: Result) -> str:
    splits = [split for split in ("test", "dev") if split in result.metrics]
    rows = [[""] + [f"{split} ({counted(result.metrics[split].examples, 'row')})" for split in splits] + [""]]
    rows.append(["per cent"] + [_pair("accuracy", "macro-F1")] * len(splits) + ["read with" if result.readings else ""])
    for contender in [learned(result), *baselines(result)]:
        row = [contender.title]
        for metrics in map(contender.scores.get, splits):
            row.append(_pair(*(percent(metrics.scores[name] if metrics else None) for name in LABEL_SCORES)))
        rows.append([*row, result.readings.get(contender.key, "")])
    return aligned(rows, left=(0, len(splits) + 1))


def _pair(accuracy: str, macro_f1: str) -> str:
    return f"{accuracy:>10}{macro_f1:>10}"
