"""The final evaluation: the learned prompt beside the baselines, all on the same rows. The budget does not count it."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from promptopt.errors import RunError, UserError
from promptopt.predictor import Evaluation, Predictor
from promptopt.progress import RowProgress
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import score_name, score_text
from promptopt.runs.intervals import lead_interval, score_interval
from promptopt.runs.records import BySplit, Candidate, Interval, Result
from promptopt.search.candidates import Standing
from promptopt.tasks.task import Task

TO_BEAT = {
    "init": "the starting prompt",
    "examples": "the messages with examples",
    "bias": "the messages with a bias",
    "replies": "the messages with chosen reply words",
    "opening": "the messages with learned words",
    "manual": "the manual prompt",
    "empty_tuned": "the score without the learned words",
    "empty": "the empty prompt",
    "random": "random prompts",
    "majority": "the majority class",
    "plain": "its prompt alone",
}
BESIDE = {"embedder_alone": "the embedder alone", "plain_empty": "the empty prompt alone"}
WHY_LOST = "The rows that it was fitted on may be too few, wrongly labelled, or unlike these."
# The test rows are no measure of speed if the cache had more answers than this for each of them.
MOST_CACHED = 0.2
# Nor are they if the time limit left fewer than this.
FEWEST_TIMED = 64
# Under `budget.minutes`, each of these may take this share of the time left.
OTHER_SPLIT_SHARE = 0.15
BASELINE_SHARE = 0.9
FITTED = {"train", "dev"}


def final_evaluation(task: Task, winner: Predictor, result: Result, folder: RunFolder) -> Result:
    """Return the result with the scores of the winner and of the baselines."""
    rows = task.reported_rows
    if not rows.keys() & {"dev", "test"}:
        task.warn("The run has no measured score, because it has no labelled rows. To get one, set data.test.")
        return result
    *unreported, reported = rows
    baselines = task.baselines(winner)
    splits = {name: task.splits_of(name) for name, baseline in baselines.items() if baseline}
    total = sum(len(rows[split]) for each in [rows, *splits.values()] for split in each)
    found: dict[str, dict[str, Evaluation]] = {}
    speeds: dict[str, float] = {}
    embedding_before = task.store.embedding_seconds
    with closing(RowProgress("Evaluating", task.show_progress, total, task.deadline.left)) as progress:
        advance = progress.advance
        with _timing(task, "learned", speeds):
            own = task.evaluate_in_time(winner, reported, task.reported_share, advance)
        learned = {split: task.evaluate_in_time(winner, split, OTHER_SPLIT_SHARE, advance) for split in unreported}
        learned[reported] = own
        folder.write_predictions(own.records)
        if learned.keys() >= FITTED:
            fitted = [*learned["train"].records, *learned["dev"].records]
            folder.write_predictions(fitted, folder.training_predictions_file)
        for name, baseline in baselines.items():
            try:
                with task.deadline.attempt(f"the score of {(TO_BEAT | BESIDE).get(name, name)}", BASELINE_SHARE):
                    if predictor := baseline and baseline():
                        # A prompt that the head reads under has been read already, so its time says nothing.
                        with _timing(task, name, speeds if name == "plain" and result.steps else {}):
                            found[name] = {x: task.evaluate(predictor, x, advance) for x in splits[name]}
            except (UserError, RunError) as error:
                if not task.excuses(error):
                    raise
                task.warn(f"The {name} baseline has no score. {error}")
    others = {name: each[reported] for name, each in found.items()}
    # By now the embedder has read each test row once, for one of these two.
    if "learned" in speeds and "embedder_alone" in others:
        speeds["embedder_alone"] = own.metrics.examples / max(task.store.embedding_seconds - embedding_before, 1e-6)
    if "init" in others:
        folder.write_predictions(others["init"].records, folder.starting_predictions_file)
    update = {
        "metrics": _metrics(learned),
        "baselines": dict.fromkeys(baselines) | {name: _metrics(each) for name, each in found.items()},
        "duplicates": [name for name, each in others.items() if _is_copy(each, own, name in task.equals)],
        "rows_a_second": speeds.get("learned"),
        "speeds": {name: speed for name, speed in speeds.items() if name in others},
        "judges": dict(own.judges),
        "readings": {name: each.reading for name, each in {"learned": own, **others}.items() if each.reading},
    }
    result = result.model_copy(update=update | _intervals(own, others))
    for warning in task.doubts(own) + _unbeaten(task, own, others, result):
        task.warn(warning)
    return result


def finalists(task: Task, winner: Predictor, listed: Sequence[Standing], metrics: BySplit) -> list[Candidate]:
    """Return the prompts that the result lists. If the winner has `metrics` on train, the first few get dev scores."""
    candidates = [Candidate(prompt=each.prompt.text, reward=each.reward, examples=each.examples) for each in listed]
    shared = winner.exported().get("words")
    with task.deadline.attempt("the label words and scores of some runners-up"):
        for place, each in enumerate(listed):
            predictor = task.finalist(each.prompt)
            own = predictor.exported() if predictor else {}
            read = {"words": None if own.get("words") == shared else own.get("words"), "offsets": own.get("offsets")}
            if predictor and metrics.keys() >= FITTED and place <= task.runners_up:
                read["dev"] = task.evaluate(predictor, "dev").metrics if place else metrics["dev"]
            candidates[place] = candidates[place].model_copy(update=read)
    return candidates


@contextmanager
def _timing(task: Task, name: str, speeds: dict[str, float]) -> Iterator[None]:
    """Note how many test rows a local classifier reads in a second."""
    settings = task.settings
    store = task.store
    hits = store.disk_hits
    started = time.monotonic() - store.loading_seconds
    yield
    rows = len(task.reported_rows.get("test", ()))
    # A student is timed beside its teacher.
    is_local = not (settings.task.generates or settings.task_lm.url or settings.data.teacher)
    seconds = time.monotonic() - store.loading_seconds - started
    is_enough = rows >= min(FEWEST_TIMED, len(task.splits.test))
    if is_local and is_enough and seconds > 0 and store.disk_hits - hits < MOST_CACHED * rows:
        speeds[name] = rows / seconds


def _is_copy(baseline: Evaluation, own: Evaluation, under_any_name: bool) -> bool:
    same = (baseline.metrics, baseline.reading, baseline.records) == (own.metrics, own.reading, own.records)
    return same and (under_any_name or baseline.prompt == own.prompt)


def _unbeaten(task: Task, own: Evaluation, others: dict[str, Evaluation], result: Result) -> list[str]:
    """Return a warning for the baselines that the result lost to, and one for those that it only ties."""
    score = own.metrics.headline
    lost = []
    tied = []
    for key, other in others.items():
        lead = own.metrics.scores[score] - other.metrics.scores[score]
        gain = result.gains.get(key) or Interval(mean=lead, low=lead, high=max(lead, 0))
        is_itself = key in result.duplicates and (not task.searches or own.prompt == "" or key in task.equals)
        if key not in TO_BEAT or is_itself:
            continue
        named = f"{TO_BEAT[key]} ({score_text(score, other.metrics.scores[score], own.metrics.scores[score])})"
        if gain.high < 0:
            lost.append(named)
        elif gain.low <= 0 and key not in task.equals and (key == "majority" or {own.prompt, other.prompt} != {""}):
            tied.append(named)
    ours = f"{score_name(score)} of {score_text(score, own.metrics.scores[score])}"
    opening = f"On {own.split}, {task.subject}'s {ours}"
    warnings = []
    if lost:
        warnings.append(f"{opening} lost to {' and '.join(lost)}. {WHY_LOST} {task.advice}")
    if tied:
        warnings.append(f"{opening} does not beat {' or '.join(tied)} by more than chance. {task.advice}")
    return warnings


def _intervals(own: Evaluation, others: dict[str, Evaluation]) -> dict[str, object]:
    if own.row_scores is None or len(own.row_scores) < 3:
        return {}
    scores = {name: each.row_scores for name, each in others.items() if each.row_scores is not None}
    score = own.metrics.headline
    is_paired = "plain" in scores and "plain_empty" in scores
    return {
        "prompt_gain": lead_interval(scores["plain"] - scores["plain_empty"], score) if is_paired else None,
        "intervals": {
            name: score_interval(each, score) for name, each in {"learned": own.row_scores, **scores}.items()
        },
        "gains": {name: lead_interval(own.row_scores - each, score) for name, each in scores.items()},
    }


def _metrics(evaluations: dict[str, Evaluation]) -> BySplit:
    return {split: each.metrics for split, each in evaluations.items()}
