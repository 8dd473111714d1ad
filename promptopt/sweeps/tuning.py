"""Optuna chooses a sweep's jobs by their dev scores. The study is rebuilt from the jobs, so nothing else is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from promptopt.config.compose import choices
from promptopt.config.overrides import LIST_KEYS, NAME_KEYS, TEXT_KEYS, Overrides
from promptopt.errors import UserError
from promptopt.runs.formatting import quoted, score_text
from promptopt.runs.pooling import read_outcome
from promptopt.runs.records import Job, Result
from promptopt.runs.sweep import job_name, read_sweep
from promptopt.sweeps.engines import Tuning

# A repeated trial would repeat its score. Optuna is asked again this often, and then at random this often.
GUIDED_DRAWS = 10
RANDOM_DRAWS = 300
NO_DEV_SCORE = (
    "Optuna tunes the dev score, and job {} has no labelled dev rows to give one. "
    "Set data.train to a file with labels, or list the values to try without hydra/sweeper=optuna."
)


def tuned_score(result: Result) -> str:
    """What tuning maximises: macro-F1, or in generation the headline score."""
    dev = result.metrics["dev"]
    return "macro_f1" if "macro_f1" in dev.scores else dev.headline


def dev_score(result: Result) -> float:
    return result.metrics["dev"].scores[tuned_score(result)]


def interval(key: str, value: str) -> IntervalSweep | None:
    if key in TEXT_KEYS | LIST_KEYS | NAME_KEYS or "interval(" not in value:
        return None
    try:
        found = OverridesParser.create().parse_override(f"{key}={value}").value()
    except HydraException as error:
        raise UserError(f"Could not read {key}={value}. Write it as in tag(log,interval(1e-5,1e-3)).") from error
    if not isinstance(found, IntervalSweep):
        return None
    start, end = found.start or 0, found.end or 0
    if not start < end or ("log" in found.tags and start <= 0):
        raise UserError(f"In {key}={value}, the lower end must come first, and with tag(log,...) be above 0.")
    return found


def extremes(key: str, value: str) -> list[str]:
    """The values that must pass the checks: an interval's ends, or every choice."""
    found = interval(key, value)
    return [str(found.start), str(found.end)] if found else choices(key, value)


def next_trials(path: Path, space: Overrides, jobs: Sequence[Job], tuning: Tuning, count: int) -> list[Job]:
    """Up to `count` more jobs: fewer once there are `n_trials`, or when nothing new is left to try."""
    import optuna

    for each in (read_outcome(path, job) for job in jobs):
        if each.result and each.finished and "dev" not in each.result.metrics:
            raise UserError(NO_DEV_SCORE.format(job_name(each.job)))
    distributions = {key: _distribution(key, value) for key, value in space.items()}
    seed = (tuning.seed * 1_000_003 + len(jobs)) % 2**32
    at_random = optuna.samplers.RandomSampler(seed)
    with _quiet():
        guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=tuning.n_startup_trials)
        study = optuna.create_study(direction="maximize")
        for job, result in _finished(path, jobs):
            params = {key: _parameter(distributions[key], job.overrides[key]) for key in space}
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=dev_score(result)))
        tried, fresh = [job.overrides for job in jobs], []
        for index in range(len(jobs), min(len(jobs) + count, tuning.n_trials)):
            for draw in range(GUIDED_DRAWS + RANDOM_DRAWS):
                study.sampler = guided if tuning.sampler == "tpe" and draw < GUIDED_DRAWS else at_random
                trial = study.ask(distributions)
                overrides = {key: _text(distributions[key], trial.params[key]) for key in space}
                if overrides not in tried:
                    break
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                break
            tried.append(overrides)
            fresh.append(Job(folder=str(index), overrides=overrides))
    return fresh


def best_trial(path: Path) -> str | None:
    """A line about it, if the sweep is tuned and any trial has finished."""
    sweep = read_sweep(path)
    if not sweep.space or not (finished := _finished(path, sweep.jobs)):
        return None
    job, result = max(finished, key=lambda each: dev_score(each[1]))
    score = score_text(tuned_score(result), dev_score(result))
    return f"Best trial: {job_name(job)}, with a dev score of {score}: {quoted(result.prompt)}"


def _finished(path: Path, jobs: Sequence[Job]) -> list[tuple[Job, Result]]:
    outcomes = [read_outcome(path, job) for job in jobs]
    return [
        (each.job, each.result) for each in outcomes if each.result and each.finished and "dev" in each.result.metrics
    ]


def _distribution(key: str, value: str) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if found := interval(key, value):
        if isinstance(found.start, int) and isinstance(found.end, int):
            return IntDistribution(found.start, found.end, log="log" in found.tags)
        return FloatDistribution(found.start, found.end, log="log" in found.tags)
    options = choices(key, value)
    if value.startswith("range(") and all(each.lstrip("-").isdecimal() for each in options):
        numbers = sorted(map(int, options))
        return IntDistribution(numbers[0], numbers[-1], step=numbers[1] - numbers[0])
    return CategoricalDistribution(list(dict.fromkeys(options)))


def _text(distribution: Any, parameter: str | int | float) -> str:
    if isinstance(parameter, float):  # rounded, for the table and for typing it again
        parameter = min(max(float(f"{parameter:.4g}"), distribution.low), distribution.high)
    return str(parameter)


def _parameter(distribution: Any, text: str) -> str | int | float:
    return text if hasattr(distribution, "choices") else distribution.to_external_repr(float(text))


@contextmanager
def _quiet() -> Iterator[None]:
    from optuna import logging

    before = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(before)
