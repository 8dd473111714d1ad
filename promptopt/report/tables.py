"""A result as one list of rows, which every table and page renders, and the text that ends a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from promptopt.data.examples import counted
from promptopt.runs.export import Export
from promptopt.runs.formatting import SHARES, aligned, decimals, duration, quoted, score_name, score_text
from promptopt.runs.intervals import shown_interval
from promptopt.runs.records import Interval, Metrics, Outcome, Result

LONGEST_IN_A_TABLE = 48
NAMES = {
    "learned": "learned prompt",
    "plain": "prompt alone",
    "plain_empty": "empty prompt alone",
    "init": "starting prompt",
    "manual": "manual prompt",
    "empty_tuned": "without the learned words",
    "empty": "empty prompt",
    "random": "random prompts",
    "majority": "majority class",
}
# Each rung of a chat model's ladder adds something to the one before it.
RUNGS = {
    "init": "your messages",
    "examples": "with examples",
    "bias": "with a bias",
    "replies": "with chosen reply words",
    "opening": "with the learned words",
}
STOP_REASONS = {
    "queries": "The search used up its queries",
    "minutes": "The search used up its time",
    "tokens": "The search used up its tokens",
    "steps": "The search took all its steps",
    "patience": "The search had stopped improving",
    "exhausted": "The search found no new prompts to try",
    "interrupted": "The run was interrupted",
}


@dataclass(frozen=True)
class ScoreRow:
    """The scores of one predictor on one split."""

    name: str
    split: str
    metrics: Metrics
    # The interval is that of the first score.
    interval: Interval | None = None
    scored_by: str = ""
    # The prompt is None where the name says it all.
    prompt: str | None = None
    # This is the paired lead of the run's result over this row.
    lead: Interval | None = None
    rows_a_second: float | None = None
    task_lm: str = ""
    refitted: bool = False

    @property
    def title(self) -> str:
        is_shown = self.prompt and len(self.prompt) <= LONGEST_IN_A_TABLE
        return f"{self.name} {quoted(self.prompt or '')}" if is_shown else self.name


def score_rows(outcome: Outcome, export: Export | None, split: str | None = None) -> dict[str, ScoreRow]:
    """Return the row of `learned`, and then the baselines from the best. A chat model's rungs keep their order."""
    scored = outcome.scored(split)
    is_reported = split in (None, outcome.reported_split)
    keys = sorted(scored, key=lambda key: (key != "learned", -scored[key].score))
    names = dict(NAMES)
    speeds = {**outcome.speeds, "learned": outcome.rows_a_second}
    prompts = {"plain": outcome.prompt, "manual": outcome.manual_prompt, "init": outcome.init_prompt}
    if export and export.head:
        names["learned"] = "classifier"
    elif export and export.conversation and export.generation:
        names |= RUNGS | {"learned": "your messages (saved)" if "init" in outcome.duplicates else "new request (saved)"}
    elif export and export.opens_reply and scored:
        # The result stands in the place of the rung that was kept.
        kept = next(iter(outcome.duplicates), "opening")
        keys = [key for key in scored if key not in ("learned", "majority")]
        keys.insert(keys.index(kept) if kept in keys else len(keys), "learned")
        keys += ["majority"] * ("majority" in scored)
        names |= RUNGS | {"learned": f"{RUNGS.get(kept, kept)} (saved)"}
    return {
        key: ScoreRow(
            name=names.get(key, key.replace("_", " ")),
            split=split or str(outcome.reported_split),
            metrics=scored[key],
            interval=shown_interval(scored[key], outcome.intervals.get(key) if is_reported else None),
            scored_by=outcome.readings.get(key, ""),
            prompt=prompts.get(key),
            lead=outcome.gains.get(key) if is_reported else None,
            rows_a_second=speeds.get(key),
        )
        for key in keys
        # A copy of the result says nothing. But a head may keep the user's own prompt while the run exports another.
        if key not in outcome.duplicates or prompts.get(key) not in (None, outcome.prompt)
    }


def score_table(rows: Collection[ScoreRow]) -> str:
    """A run, `eval` and a notebook all show this table. A column that would say nothing is left out."""
    if not rows:
        return ""
    *_, last = rows
    headline = last.metrics.headline
    like = max(abs(row.metrics.score) for row in rows)
    is_transfer = len({row.task_lm for row in rows}) > 1
    has_one_size = len({row.metrics.examples for row in rows}) == 1
    names = {
        "model": [row.task_lm if is_transfer else "" for row in rows],
        last.split + f" ({counted(last.metrics.examples, 'row')})" * has_one_size: [row.title for row in rows],
    }
    numbers = {"rows": ["" if has_one_size else f"{row.metrics.examples:,}" for row in rows]}
    for name in last.metrics.scores:
        numbers[score_name(name)] = [score_text(name, row.metrics.scores.get(name), like) for row in rows]
    numbers["95% interval"] = [span(row.interval, headline, like) for row in rows]
    # Rewards and overlaps differ far more between rows than between prompts, so only a paired lead tells much.
    if headline not in SHARES:
        numbers["the result's lead (95%)"] = [points(row.lead, headline) for row in rows]
    numbers["rows a second"] = [f"{row.rows_a_second:,.1f}" if row.rows_a_second else "" for row in rows]
    remarks = {
        "scored by": [row.scored_by for row in rows],
        "refitted": ["yes" if row.refitted else "no" if is_transfer else "" for row in rows],
    }
    shown = {title: cells for title, cells in (names | numbers | remarks).items() if any(cells)}
    left = [at for at, title in enumerate(shown) if title not in numbers]
    return aligned([list(shown), *zip(*shown.values(), strict=True)], left)


def span(interval: Interval | None, score: str, like: float | None = None) -> str:
    return " to ".join(score_text(score, end, like) for end in (interval.low, interval.high)) if interval else ""


def points(gain: Interval | None, score: str) -> str:
    """A gain and any interval that it has are all given with the same decimals."""
    if gain is None:
        return ""
    values = [(100 if score in SHARES else 1) * each for each in (gain.mean, gain.low, gain.high)]
    mean, low, high = (f"{each:+z.{decimals(score, values)}f}" for each in values)
    return mean if gain.low == gain.high else f"{mean} ({low} to {high})"


def judge_lines(judges: Mapping[str, str | float]) -> list[str]:
    return [
        f"That judge's held-out accuracy is {each:.1%}."
        if isinstance(each, float)
        else f"{name.capitalize()} is judged by {each}."
        for name, each in judges.items()
    ]


def cost_line(result: Result) -> str:
    waited = duration(result.waited_seconds or result.seconds)
    paid = f"{counted(result.tokens or 0, 'token')} and {result.evaluation_tokens or 0:,} for the evaluation"
    if result.stop_reason == "steps" and not result.steps:
        return f"Done in {waited}." if result.tokens is None else f"Done in {waited}, with {paid}."
    used = [counted(result.queries, "query", "queries"), counted(result.steps, "step"), waited]
    if result.tokens is not None:
        used.insert(1, paid)
    return f"{', '.join(used)}. {STOP_REASONS.get(result.stop_reason, 'Done')}."


def run_summary(result: Result, export: Export) -> str:
    """The text that ends a run says what `predict` uses, how well that scores, and how fast it is."""
    is_interrupted = result.stop_reason == "interrupted"
    lines = [f"{'Best prompt so far' if is_interrupted else 'Prompt'}: {quoted(result.prompt)}"]
    if export.head:
        lines = [f"Classifier: {' + '.join(export.models) or 'character n-grams'}"]
    elif export.opens_reply:
        opening = f" The reply opens with {quoted(result.prompt)}." if result.prompt else ""
        lines = [f"Request for {export.task_lm}.{opening}"]
    elif result.per_input:
        lines = [f"A prompt for each input, such as {quoted(result.prompt)}"]
    if result.template is not None:
        lines.append(f"Template: {quoted(result.template)}")
    lines += ["", score_table(score_rows(result, export).values()) or "No measured score.", ""]
    if speed := result.rows_a_second:
        lines.append(f"At {speed:,.1f} rows a second, 10,000 rows take {duration(10_000 / speed)} on this machine.")
    if result.prompt_gain:
        gain = points(result.prompt_gain, "accuracy")
        lines.append(f"Without the classifier, the learned prompt gains {gain} points over an empty one.")
    return "\n".join([*lines, *judge_lines(result.judges), *result.notes, cost_line(result)])
