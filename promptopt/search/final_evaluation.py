"""The final evaluation: the learned prompt beside the baselines, all on the same rows. The budget does not count it."""

from collections.abc import Sequence
from contextlib import closing

from promptopt.errors import RunError, UserError
from promptopt.predictor import Evaluation, Predictor
from promptopt.progress import RowProgress
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import score_name, score_text
from promptopt.runs.intervals import interval
from promptopt.runs.records import BySplit, Interval, Result
from promptopt.search.problem import Problem

TO_BEAT = {
    "init": "the starting prompt",
    "manual": "the manual prompt",
    "empty_tuned": "the empty prompt when it is read the same way",
    "empty": "the empty prompt",
    "random": "random prompts",
    "majority": "the majority class",
}


def final_evaluation(
    problem: Problem, finalists: Sequence[Predictor], result: Result, folder: RunFolder, show_progress: bool
) -> tuple[Result, list[str]]:
    """The result with its scores, and any warnings. `finalists` are the predictors of the result's candidates."""
    rows, baselines, runners_up = (
        problem.final_rows,
        problem.baselines(finalists[0]),
        finalists[1 : 1 + problem.runners_up],
    )
    if not rows.keys() & {"dev", "test"}:
        return result, ["The run has no measured score, because it has no labelled rows. To get one, set data.test."]
    reported = "test" if "test" in rows else "dev"
    splits = {name: _splits_of(problem, name, reported) for name, baseline in baselines.items() if baseline}
    total = sum(len(rows[split]) for each in [rows, *splits.values(), ["dev"] * len(runners_up)] for split in each)
    found: dict[str, dict[str, Evaluation]] = {}
    warnings, candidates = [], list(result.candidates)
    with closing(RowProgress("Evaluating", show_progress, total)) as progress:
        learned = {split: problem.evaluate(finalists[0], split, progress.advance) for split in rows}
        folder.write_predictions(learned[reported].records)
        if "train" in learned:
            fitted = [record for split in ("train", "dev") for record in learned[split].records]
            folder.write_predictions(fitted, folder.training_predictions_file)
        for name, baseline in baselines.items():
            try:
                if predictor := baseline and baseline():
                    found[name] = {s: problem.evaluate(predictor, s, progress.advance) for s in splits[name]}
            except (UserError, RunError) as error:
                if not problem.excuses(error):
                    raise
                warnings.append(f"The {name} baseline has no score. {error}")
        for index, predictor in enumerate(runners_up, 1):
            dev = problem.evaluate(predictor, "dev", progress.advance).metrics
            candidates[index] = candidates[index].model_copy(update={"dev": dev})
    if problem.baselines_on_every_split and "dev" in learned:
        candidates[0] = candidates[0].model_copy(update={"dev": learned["dev"].metrics})
    own, others = learned[reported], {name: each[reported] for name, each in found.items()}
    if "init" in others:
        folder.write_predictions(others["init"].records, folder.starting_predictions_file)
    spreads = _intervals(own, others)
    warnings += problem.doubts(own) + _unbeaten(problem, own, others, spreads.get("gains", {}))
    update = {
        "metrics": _metrics(learned),
        "baselines": dict.fromkeys(baselines) | {name: _metrics(each) for name, each in found.items()},
        "candidates": candidates,
        "judges": dict(own.judges),
        "readings": {name: each.reading for name, each in {"learned": own, **others}.items() if each.reading},
    }
    return result.model_copy(update=update | spreads), warnings


def _splits_of(problem: Problem, baseline: str, reported: str) -> list[str]:
    """The starting prompt is always shown on dev, where the run promises to match it."""
    everywhere = problem.baselines_on_every_split and baseline not in problem.reported_only
    return [
        each for each in problem.final_rows if everywhere or each == reported or (baseline, each) == ("init", "dev")
    ]


def _unbeaten(
    problem: Problem, own: Evaluation, others: dict[str, Evaluation], gains: dict[str, Interval]
) -> list[str]:
    """A warning that names each baseline whose paired interval does not show the learned prompt ahead."""
    score, unbeaten = own.metrics.headline, []
    for key, other in others.items():
        ours, theirs = own.metrics.scores[score], other.metrics.scores[score]
        kept_on_request = key == "init" and problem.context.budget.settings.steps == 0
        if key in TO_BEAT and not kept_on_request and (gains[key].low if key in gains else ours - theirs) <= 0:
            unbeaten.append(f"{TO_BEAT[key]} ({score_text(score, theirs)})")
    opening = (
        f"On {own.split}, the learned prompt's {score_name(score)} of {score_text(score, own.metrics.scores[score])}"
    )
    return [f"{opening} does not beat {' or '.join(unbeaten)} by more than chance. {problem.advice}"] * bool(unbeaten)


def _intervals(own: Evaluation, others: dict[str, Evaluation]) -> dict[str, dict[str, Interval]]:
    if own.row_scores is None or len(own.row_scores) < 3:
        return {}
    scores = {name: each.row_scores for name, each in others.items() if each.row_scores is not None}
    return {
        "intervals": {name: interval(each) for name, each in {"learned": own.row_scores, **scores}.items()},
        "gains": {name: interval(own.row_scores - each) for name, each in scores.items()},
    }


def _metrics(evaluations: dict[str, Evaluation]) -> BySplit:
    return {split: each.metrics for split, each in evaluations.items()}
