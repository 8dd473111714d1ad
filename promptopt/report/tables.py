"""A result as one list of rows, which every table, CSV file and page renders, and the tables of the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from promptopt.runs.export import Outcome
from promptopt.runs.formatting import SHARES, aligned, counted, decimals, duration, quoted, score_name, score_text
from promptopt.runs.intervals import highest, proportion_interval
from promptopt.runs.records import Interval, Metrics, Result

LONGEST_IN_A_TABLE = 48
_NAMES = {
    "learned": "learned prompt",
    "teacher": "teacher",
    "plain": "learned prompt alone",
    "plain_empty": "empty prompt alone",
    "opening": "with learned words",
    "replies": "with chosen reply words",
    "bias": "with a bias",
    "examples": "with examples",
    "init": "starting prompt",
    "manual": "manual prompt",
    "empty_tuned": "without the learned words",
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
class ScoreRow:
    """The scores of one predictor on one split."""

    name: str
    split: str
    metrics: Metrics
    # The interval is that of the first score.
    interval: Interval | None = None
    scored_by: str = ""
    task_lm: str = ""
    refitted: bool = False
    # The key is `learned`, `finalist` or that of a baseline.
    key: str = ""
    # The prompt is None where the name says it all.
    prompt: str | None = None
    # This is the paired lead of the learned prompt over this row.
    lead: Interval | None = None

    @property
    def score(self) -> float:
        return self.metrics.scores[self.metrics.headline]

    @property
    def title(self) -> str:
        if self.prompt is None or len(self.prompt) > LONGEST_IN_A_TABLE or self.key == "learned":
            return self.name
        return f"{self.name} {quoted(self.prompt)}"

    @property
    def in_a_sentence(self) -> str:
        return f"the prompt {self.name}" if self.key == "empty_tuned" else f"the {self.name}"


def outcome_rows(outcome: Outcome | Result) -> list[ScoreRow]:
    """The rows of test come before those of dev, and in each split the learned prompt comes first."""
    scores = {"learned": outcome.metrics, **outcome.baselines}
    return [
        ScoreRow(name, split, metrics, key=key)
        for split in ("test", "dev")
        for key, name in _NAMES.items()
        if split in outcome.metrics and (metrics := (scores.get(key) or {}).get(split))
    ]


def result_rows(result: Result) -> list[ScoreRow]:
    """These have all that the result knows of each row. A baseline that is the learned predictor itself is left out."""
    prompts = {"manual": result.manual_prompt, "init": result.init_prompt}
    # A head may keep the user's own prompt while the run exports another.
    hidden = [key for key in result.duplicates if prompts.get(key) in (None, result.prompt)]
    prompts["learned"] = None if has_head(result) else result.prompt
    names = ({"learned": "classifier"} if has_head(result) else {}) | (
        {} if result.steps else {"plain": "prompt alone"}
    )
    if "bias" in result.baselines:
        names = {"learned": "request, with learned words" if result.prompt else "request", "init": "your messages"}
    return [
        replace(
            row,
            name=names.get(row.key, row.name),
            prompt=prompts.get(row.key),
            interval=interval_of(row.metrics, result.intervals.get(row.key) if is_reported else None),
            lead=result.gains.get(row.key) if is_reported else None,
            scored_by=result.readings.get(row.key, ""),
        )
        for row in outcome_rows(result)
        for is_reported in [row.split == result.reported_split]
        if row.key not in hidden
    ]


def interval_of(metrics: Metrics, stored: Interval | None) -> Interval | None:
    """An accuracy's interval follows from the number of rows. A stored one is cut to the range of its score."""
    score = metrics.scores[metrics.headline]
    if metrics.headline == "accuracy" and metrics.examples:
        return proportion_interval(score, metrics.examples)
    if stored is None or metrics.headline == "reward":
        return stored
    return Interval(mean=score, low=max(stored.low, min(score, 0)), high=min(stored.high, highest(metrics.headline)))


def has_head(result: Result) -> bool:
    return any(word in result.readings.get("learned", "") for word in ("head", "combines"))


def why_stopped(result: Result) -> str:
    if result.stop_reason == "steps" and not result.steps:
        return "Done"
    return f"Stopped: {_STOP_REASONS.get(result.stop_reason, result.stop_reason)}"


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


def run_summary(result: Result) -> str:
    """The text that ends a run has its prompt, and its scores beside those of the baselines."""
    cost = (
        f"{counted(result.queries, 'query', 'queries')}, {counted(result.steps, 'step')}, "
        f"{duration(result.waited_seconds or result.seconds)}. {why_stopped(result)}."
    )
    if result.tokens is not None:
        cost += f"\n{counted(result.tokens, 'token')}, and {result.evaluation_tokens or 0:,} more for the evaluation."
    rows = result_rows(result)
    if not rows and result.stop_reason == "interrupted":
        return f"Best prompt so far: {quoted(result.prompt)}\n\nNot evaluated.\n{cost}"
    lines = [f"{'A prompt for each input, such as' if result.per_input else 'Prompt:'} {quoted(result.prompt)}"]
    if "bias" in result.baselines:
        lines = [f"The reply opens with: {quoted(result.prompt)}" if result.prompt else "No opening words were kept."]
    if result.template is not None:
        lines.append(f"Template: {quoted(result.template)}")
    if not rows:
        lines += ["", "No measured score."]
    elif "accuracy" in rows[0].metrics.scores:
        lines += ["", _splits_table(rows), ""]
    else:
        lines += ["", _leads_table([row for row in rows if row.split == result.reported_split]), ""]
    lines += judge_lines(result.judges)
    if result.prompt_gain:
        lines.append(f"The learned text adds {points(result.prompt_gain, 'accuracy')} points when it is used alone.")
    lines += result.notes
    if speed := result.rows_a_second:
        lines.append(f"It predicts {speed:,.1f} rows a second here, so 10,000 rows take {duration(10_000 / speed)}.")
    return "\n".join([*lines, cost])


def _splits_table(rows: Sequence[ScoreRow]) -> str:
    """A classifier has few scores, so its splits stand side by side."""
    sizes = {row.split: row.metrics.examples for row in rows if row.key == "learned"}
    scores = {(row.key, row.split): row.metrics.scores for row in rows}
    table = [["", *(f"{split} ({counted(size, 'row')})" for split, size in sizes.items()), ""]]
    table.append(["per cent", *["  accuracy  macro-F1"] * len(sizes), "scored by" if rows[0].scored_by else ""])
    for key, row in sorted({row.key: row for row in rows}.items(), key=lambda item: list(_NAMES).index(item[0])):
        own = [scores.get((key, split), {}) for split in sizes]
        cells = [
            "".join(f"{score_text(name, each.get(name)):>10}" for name in ("accuracy", "macro_f1")) for each in own
        ]
        table.append([row.title, *cells, row.scored_by])
    return aligned(table, left=(0, len(sizes) + 1))


def _leads_table(rows: Sequence[ScoreRow]) -> str:
    own = rows[0].metrics
    lead = f"lead in {score_name(own.headline)} (95%)" if any(row.lead for row in rows) else ""
    table = [[f"{rows[0].split} ({counted(own.examples, 'row')})", *map(score_name, own.scores), lead]]
    for row in rows:
        texts = [score_text(name, row.metrics.scores.get(name), like) for name, like in own.scores.items()]
        table.append([row.title, *texts, points(row.lead, own.headline)])
    return aligned(table)


def transfer_rows(result: Result, task_lm: str, split: str) -> list[ScoreRow]:
    """These are the run's own scores, which `eval` sets beside those on another task LM."""
    return [
        replace(row, task_lm=task_lm, name=quoted(result.prompt) if row.key == "learned" else row.name)
        for row in result_rows(result)
        if row.split == split
    ]


def eval_table(rows: Sequence[ScoreRow]) -> str:
    """`eval` and a notebook show this table. A column that would say nothing is left out."""
    if not rows:
        return ""
    last = rows[-1].metrics
    like = max(abs(row.score) for row in rows)
    is_transfer = len({row.task_lm for row in rows}) > 1
    ends = [(row.interval.low, row.interval.high) if row.interval else () for row in rows]
    columns = {
        "task LM": [row.task_lm if is_transfer else "" for row in rows],
        "prompt": [row.title for row in rows],
        "split": [row.split for row in rows],
        "examples": [str(row.metrics.examples) for row in rows],
        **{
            score_name(key): [score_text(key, row.metrics.scores.get(key), like) for row in rows] for key in last.scores
        },
        "95% interval": [" to ".join(score_text(last.headline, end, like) for end in pair) for pair in ends],
        "scored by": [row.scored_by for row in rows],
        "refitted": ["yes" if row.refitted else "no" if is_transfer else "" for row in rows],
    }
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    left = [at for at, title in enumerate(shown) if title in ("task LM", "prompt", "split", "scored by", "refitted")]
    return aligned([list(shown), *zip(*shown.values(), strict=True)], left)
