"""The final evaluation: the learned prompt beside the baselines, all on the same rows. The budget does not count it."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
from scipy import stats

from promptopt.errors import RunError, UserError
from promptopt.predictor import Evaluation, Predictor
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import BySplit, Interval, Result
from promptopt.search.problem import Problem
from promptopt.search.progress import RowProgress

TRIVIAL = {"empty": "the empty prompt", "majority": "the majority class"}


def final_evaluation(
    problem: Problem, finalists: Sequence[Predictor], result: Result, folder: RunFolder, show_progress: bool
) -> tuple[Result, list[str]]:
    """The result with its scores, and any warnings. `finalists` are the predictors of the result's candidates."""
    rows, baselines, runners_up = problem.final_rows, problem.baselines(), finalists[1 : 1 + problem.runners_up]
    reported = "test" if "test" in rows else "dev"
    # The starting prompt is always shown on dev, where the run promises to match it.
    splits = {
        name: [s for s in rows if problem.baselines_on_every_split or s == reported or (name, s) == ("init", "dev")]
        for name, baseline in baselines.items()
        if baseline
    }
    total = sum(len(rows[split]) for each in [rows, *splits.values(), ["dev"] * len(runners_up)] for split in each)
    found: dict[str, dict[str, Evaluation]] = {}
    warnings, candidates = [], list(result.candidates)
    with closing(RowProgress("Evaluating", show_progress, total)) as progress:
        learned = {split: problem.evaluate(finalists[0], split, progress.advance) for split in rows}
        folder.write_predictions(learned[reported].records)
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
    if problem.runners_up:
        candidates[0] = candidates[0].model_copy(update={"dev": learned["dev"].metrics})
    own, others = learned[reported], {name: each[reported] for name, each in found.items()}
    for key, name in TRIVIAL.items():
        if key in others and (gap := problem.shortfall(own.metrics, others[key].metrics)):
            warnings.append(f"The learned prompt does not beat {name} on {reported}: {gap}")
    update = {
        "metrics": _metrics(learned),
        "baselines": dict.fromkeys(baselines) | {name: _metrics(each) for name, each in found.items()},
        "candidates": candidates,
        "judges": dict(own.judges),
    }
    return result.model_copy(update=update | _intervals(own, others)), warnings


def interval(values: np.ndarray) -> Interval:
    """Student's 95% interval for the mean. For a paired one, pass the differences."""
    mean, margin = values.mean(), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Interval(mean=mean, low=mean - margin, high=mean + margin)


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
