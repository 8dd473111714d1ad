"""`hydra/sweeper=optuna` lets Optuna choose a sweep's jobs."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from promptopt.config.compose import choices, interval
from promptopt.config.overrides import Overrides
from promptopt.errors import UserError
from promptopt.runs.formatting import quoted, score_text
from promptopt.runs.records import Job, Result
from promptopt.settings import Section

MAX_JOBS = 10_000
# A repeated trial would repeat its score. Optuna is asked again this often, and then at random this often.
GUIDED_DRAWS = 10
RANDOM_DRAWS = 300
NO_DEV_SCORE = (
    "Optuna tunes the dev score, and job {} has no labelled dev rows to give one. "
    "Set data.train to a file with labels, or list the values to try without hydra/sweeper=optuna."
)


class Tuning(Section):
    """Its fields are the keys under `hydra.sweeper`."""

    package: ClassVar[str] = "optuna"

    n_trials: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 20
    n_jobs: PositiveInt | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    seed: NonNegativeInt = Field(0, alias="sampler.seed")
    n_startup_trials: NonNegativeInt = Field(10, alias="sampler.n_startup_trials")

    def next_trials(self, space: Overrides, jobs: Sequence[Job], width: int) -> list[Job]:
        """Return the next batch of jobs. It is empty once there are `n_trials`, or nothing new is left to try."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        distributions = {key: _distribution(key, value) for key, value in space.items()}
        seed = (self.seed * 1_000_003 + len(jobs)) % 2**32
        at_random = optuna.samplers.RandomSampler(seed)
        guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=self.n_startup_trials)
        study = optuna.create_study(direction="maximize")
        for job in jobs:
            if job.result and job.finished:
                if "dev" not in job.result.metrics:
                    raise UserError(NO_DEV_SCORE.format(job.name))
                params = {key: _parameter(distributions[key], job.overrides[key]) for key in space}
                _, score = _tuned_score(job.result)
                study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=score))
        tried = [job.overrides for job in jobs]
        repeats = 0
        wanted = min(len(jobs) + (self.n_jobs or width), self.n_trials)
        while len(tried) < wanted and repeats < GUIDED_DRAWS + RANDOM_DRAWS:
            study.sampler = guided if self.sampler == "tpe" and repeats < GUIDED_DRAWS else at_random
            trial = study.ask(distributions)
            overrides = {key: _text(distributions[key], trial.params[key]) for key in space}
            if overrides in tried:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                repeats += 1
            else:
                tried.append(overrides)
                repeats = 0
        return [Job(folder=str(index), overrides=tried[index]) for index in range(len(jobs), len(tried))]


def best_trial(jobs: Sequence[Job]) -> str | None:
    """Return a line about the best job, if any has a dev score."""
    scored = [(job, job.result) for job in jobs if job.result and "dev" in job.result.metrics]
    if not scored:
        return None
    job, result = max(scored, key=lambda each: _tuned_score(each[1])[1])
    return f"Best trial: {job.name}, with a dev score of {score_text(*_tuned_score(result))}: {quoted(result.prompt)}"


def _tuned_score(result: Result) -> tuple[str, float]:
    """Tuning maximises macro-F1, or in generation the headline score."""
    dev = result.metrics["dev"]
    name = "macro_f1" if "macro_f1" in dev.scores else dev.headline
    return name, dev.scores[name]


def _distribution(key: str, value: str) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if found := interval(key, value):
        kind = IntDistribution if isinstance(found.start, int) and isinstance(found.end, int) else FloatDistribution
        return kind(found.start, found.end, log="log" in found.tags)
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
