"""The final evaluation: the learned prompt beside the baselines, all on the same rows. The budget does not count it."""

import time
from collections.abc import Sequence
from contextlib import closing

from promptopt.errors import RunError, UserError
from promptopt.predictor import Advance, Evaluation, Predictor
from promptopt.progress import RowProgress
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import score_name, score_text
from promptopt.runs.intervals import lead_interval, score_interval
from promptopt.runs.records import BySplit, Interval, Result
from promptopt.tasks.task import Task

TO_BEAT = {
    "init": "the starting prompt",
    "examples": "the messages with examples",
    "bias": "the messages with a bias",
    "replies": "the messages with chosen reply words",
    "opening": "the messages with learned words",
    "manual": "the manual prompt",
    "empty_tuned": "the empty prompt when it is read the same way",
    "empty": "the empty prompt",
    "random": "random prompts",
    "majority": "the majority class",
    "plain": "its prompt alone",
}
WHY_LOST = "The rows that it was fitted on may be too few, wrongly labelled, or unlike these."
# The test rows are no measure of speed if the cache had more answers than this for each of them.
MOST_CACHED = 0.1
# Under `budget.minutes`, the result may take these shares of the time left. The baselines need its rows too.
REPORTED_SHARE = 0.45
OTHER_SHARE = 0.15
BASELINE_SHARE = 0.9


def final_evaluation(task: Task, finalists: Sequence[Predictor], result: Result, folder: RunFolder) -> Result:
    """Return the result with its scores. `finalists` are the predictors of the result's candidates."""
    rows = task.reported_rows
    if not rows.keys() & {"dev", "test"}:
        task.warn("The run has no measured score, because it has no labelled rows. To get one, set data.test.")
        return result
    reported = list(rows)[-1]
    runners_up = finalists[1 : 1 + task.runners_up]
    baselines = task.baselines(finalists[0])
    splits = {name: task.splits_of(name) for name, baseline in baselines.items() if baseline}
    total = sum(len(rows[split]) for each in [rows, *splits.values(), ["dev"] * len(runners_up)] for split in each)
    found: dict[str, dict[str, Evaluation]] = {}
    candidates = list(result.candidates)
    with closing(RowProgress("Evaluating", task.show_progress, total)) as progress:
        own, speed = _timed(task, finalists[0], reported, progress.advance)
        rest = [split for split in rows if split != reported]
        learned = {split: task.evaluate_in_time(finalists[0], split, OTHER_SHARE, progress.advance) for split in rest}
        learned[reported] = own
        folder.write_predictions(learned[reported].records)
        if "train" in learned:
            fitted = [record for split in ("train", "dev") for record in learned[split].records]
            folder.write_predictions(fitted, folder.training_predictions_file)
        for name, baseline in baselines.items():
            try:
                title = TO_BEAT.get(name, "the empty prompt alone")
                with task.deadline.attempt(f"the score of {title}", BASELINE_SHARE):
                    if predictor := baseline and baseline():
                        found[name] = {each: task.evaluate(predictor, each, progress.advance) for each in splits[name]}
            except (UserError, RunError) as error:
                if not task.excuses(error):
                    raise
                task.warn(f"The {name} baseline has no score. {error}")
        with task.deadline.attempt("the scores of the runners-up", BASELINE_SHARE):
            for index, predictor in enumerate(runners_up, 1):
                dev = task.evaluate(predictor, "dev", progress.advance).metrics
                candidates[index] = candidates[index].model_copy(update={"dev": dev})
    if "train" in learned:
        candidates[0] = candidates[0].model_copy(update={"dev": learned["dev"].metrics})
    others = {name: each[reported] for name, each in found.items()}
    if "init" in others:
        folder.write_predictions(others["init"].records, folder.starting_predictions_file)
    update = {
        "metrics": _metrics(learned),
        "baselines": dict.fromkeys(baselines) | {name: _metrics(each) for name, each in found.items()},
        "duplicates": [name for name, each in others.items() if _is_copy(each, own, name in task.equals)],
        "candidates": candidates,
        "rows_a_second": speed,
        "judges": dict(own.judges),
        "readings": {name: each.reading for name, each in {"learned": own, **others}.items() if each.reading},
    }
    result = result.model_copy(update=update | _intervals(own, others))
    for warning in task.doubts(own) + _unbeaten(task, own, others, result):
        task.warn(warning)
    return result


def _timed(task: Task, predictor: Predictor, split: str, advance: Advance) -> tuple[Evaluation, float | None]:
    """Evaluate the result. For a local classifier on the test rows, also return the rows that it read in a second."""
    settings = task.settings
    store = task.store
    hits = store.disk_hits
    started = time.monotonic() - store.loading_seconds
    evaluation = task.evaluate_in_time(predictor, split, REPORTED_SHARE, advance)
    seconds = time.monotonic() - store.loading_seconds - started
    rows = evaluation.metrics.examples
    # A student is timed beside its teacher.
    is_timed = split == "test" and not (settings.task.generates or settings.task_lm.url or settings.data.teacher)
    is_measure = is_timed and seconds > 0 and store.disk_hits - hits <= MOST_CACHED * rows
    return evaluation, rows / seconds if is_measure else None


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
