"""A sweep's `hydra` keys, which say where its jobs run, and Optuna, which can choose the jobs.

The keys are those of Hydra's plugins, but the engines are driven directly. The plugins end a sweep at its
first crash and pass every value through OmegaConf, and two of them pin releases that conflict with the rest.
"""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from promptopt.config.compose import choices
from promptopt.config.overrides import LIST_KEYS, NAME_KEYS, TEXT_KEYS, Overrides, Value, parse, render, unquote
from promptopt.errors import UserError
from promptopt.extras import require
from promptopt.models.keys import check_no_secret
from promptopt.runs.formatting import quoted, score_text
from promptopt.runs.records import Job, Result
from promptopt.runs.sweep import job_name, read_outcome, read_sweep
from promptopt.settings import Section

log = logging.getLogger(__name__)


MAX_JOBS = 10_000
LAUNCHER = "hydra/launcher"
SWEEPER = "hydra/sweeper"
SAMPLER = "hydra/sweeper/sampler"
PARAMS = "hydra.sweeper.params"
SBATCH = "hydra.launcher.additional_parameters"
# These are written into a batch script.
Line = Annotated[str, Field(pattern=r"^[^\n\r]+$")]
# A repeated trial would repeat its score. Optuna is asked again this often, and then at random this often.
GUIDED_DRAWS = 10
RANDOM_DRAWS = 300
NO_DEV_SCORE = (
    "Optuna tunes the dev score, and job {} has no labelled dev rows to give one. "
    "Set data.train to a file with labels, or list the values to try without hydra/sweeper=optuna."
)


def _commands(text: str) -> Value:
    return parse(text) if text.startswith("[") and text.endswith("]") else [text]


class Parallel(Section):
    """The options of every launcher that gives each job a process of its own."""

    # joblib's -1 means every core, which here is the default, memory permitting.
    n_jobs: Annotated[PositiveInt | None, BeforeValidator(lambda given: None if given == "-1" else given)] = None


class OnRay(Parallel):
    """The options of `hydra/launcher=ray`."""

    address: str | None = Field(None, alias="ray.init.address")
    num_cpus: PositiveInt | None = Field(None, alias="ray.remote.num_cpus")
    num_gpus: NonNegativeFloat | None = Field(None, alias="ray.remote.num_gpus")


class Submitted(Parallel):
    """The options of both submitit launchers."""

    timeout_min: PositiveInt = 60
    cpus_per_task: PositiveInt | None = None
    gpus_per_node: NonNegativeInt | None = None


class OnSlurm(Submitted):
    """The options of `hydra/launcher=submitit_slurm`."""

    name: Line = "promptopt"
    mem_gb: PositiveInt | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    exclude: Line | None = None
    gres: Line | None = None
    comment: Line | None = None
    mem_per_cpu: Line | None = None
    mem_per_gpu: Line | None = None
    array_parallelism: PositiveInt = 256
    signal_delay_s: PositiveInt = 120
    # Shell commands that run before the job, and any other options of `sbatch`.
    setup: Annotated[list[Line] | None, BeforeValidator(_commands)] = None
    additional_parameters: Annotated[dict[Line, Line] | None, BeforeValidator(parse)] = None


class Tuning(Section):
    """The options of `hydra/sweeper=optuna`."""

    n_trials: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 20
    n_jobs: PositiveInt | None = None
    sampler: Literal["tpe", "random"] = "tpe"
    seed: NonNegativeInt = Field(0, alias="sampler.seed")
    n_startup_trials: NonNegativeInt = Field(10, alias="sampler.n_startup_trials")


# Name -> its options, and the package that it needs.
Catalogue = Mapping[str, tuple[type[Section], str | None]]
LAUNCHERS: Catalogue = {
    "basic": (Section, None),
    "joblib": (Parallel, "joblib"),
    "ray": (OnRay, "ray"),
    "submitit_local": (Submitted, "submitit"),
    "submitit_slurm": (OnSlurm, "submitit"),
}
SWEEPERS: Catalogue = {"basic": (Section, None), "optuna": (Tuning, "optuna")}


@dataclass(frozen=True)
class Engines:
    """A sweep's launcher and sweeper, with their options."""

    # None runs the jobs in this process, one after another.
    launcher: Parallel | None
    # None runs every combination.
    tuning: Tuning | None


def part(overrides: Overrides) -> tuple[Overrides, Overrides]:
    """The `hydra` keys, and the rest. The entries of `hydra.sweeper.params` are among the rest."""
    overrides, params = _take_map(overrides, PARAMS)
    own = {key: value for key, value in overrides.items() if re.match(r"hydra[./]", key)}
    for key in sorted(params.keys() & overrides.keys()):
        log.warning("%s.%s takes the place of %s.", PARAMS, key, key)
    return own, {key: value for key, value in overrides.items() if key not in own} | params


def _take_map(overrides: Overrides, name: str) -> tuple[Overrides, Overrides]:
    """The other overrides, and the entries of a map that is given as `name={a:b}` or as `name.a=b`."""
    text = unquote(overrides.get(name, "null"))
    whole = {} if text == "null" else parse(text)
    if not isinstance(whole, dict):
        raise UserError(f"{name} must be a map. Write it as {name}.KEY=VALUE.")
    entries = {key: value if isinstance(value, str) else render(value) for key, value in whole.items()}
    entries |= {key.removeprefix(f"{name}."): value for key, value in overrides.items() if key.startswith(f"{name}.")}
    others = {key: value for key, value in overrides.items() if not f"{key}.".startswith(f"{name}.")}
    return others, {key.lstrip("+"): value for key, value in entries.items()}


def changed(stored: Overrides, changes: Overrides) -> Overrides:
    """The keys for a resumed sweep. Another launcher does not inherit the last one's options."""
    if changes.get(SWEEPER, sweeper := stored.get(SWEEPER, "basic")) != sweeper:
        raise UserError(f"{SWEEPER} cannot change in a sweep that has begun. Start a new sweep.")
    if changes.get(LAUNCHER, stored.get(LAUNCHER)) != stored.get(LAUNCHER):
        stored = {key: value for key, value in stored.items() if not key.startswith("hydra.launcher.")}
    return stored | changes


def read_engines(keys: Overrides) -> Engines:
    keys = {"hydra.sweeper.sampler" if key == SAMPLER else key: unquote(value) for key, value in keys.items()}
    for key, value in keys.items():
        check_no_secret(key, value)
    keys, sbatch = _take_map(keys, SBATCH)
    keys |= {SBATCH: render(sbatch)} if sbatch else {}
    for key in keys:
        if key not in (LAUNCHER, SWEEPER) and not key.startswith(("hydra.launcher.", "hydra.sweeper.")):
            raise UserError(
                f"{key} has no effect here. docs/how-to/scale.md lists the keys for launchers and sweepers."
            )
    return Engines(_options(keys, LAUNCHER, LAUNCHERS), _options(keys, SWEEPER, SWEEPERS))


def _options(keys: Overrides, group: str, catalogue: Catalogue) -> Any:
    name = keys.get(group, "basic")
    prefix = group.replace("/", ".") + "."
    if name not in catalogue:
        raise UserError(f"There is no {group} {name!r}. Choose from: {', '.join(catalogue)}.")
    kind, package = catalogue[name]
    given = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    known = [field.alias or key for key, field in kind.model_fields.items()]
    if unknown := [key for key in given if key not in known]:
        others = ", ".join(list(catalogue)[1:])
        fix = f"Its keys are: {', '.join(known)}." if known else f"Set {group} to one of: {others}."
        raise UserError(f"{group}={name} has no setting {prefix}{unknown[0]}. {fix}")
    if package is None:
        return None
    require(package, f"{group}={name}")
    try:
        return kind.model_validate({key: value for key, value in given.items() if value != "null"})
    except ValidationError as error:
        first = error.errors()[0]
        wanted = first["msg"].removeprefix("Input should be ")
        raise UserError(f"{prefix}{first['loc'][0]} is {first['input']!r}. Expected: {wanted}.") from error


def _tuned_score(result: Result) -> str:
    """Tuning maximises macro-F1, or in generation the headline score."""
    dev = result.metrics["dev"]
    return "macro_f1" if "macro_f1" in dev.scores else dev.headline


def _dev_score(result: Result) -> float | None:
    return result.metrics["dev"].scores[_tuned_score(result)] if "dev" in result.metrics else None


def interval(key: str, value: str) -> IntervalSweep | None:
    if key in TEXT_KEYS | LIST_KEYS | NAME_KEYS or "interval(" not in value:
        return None
    try:
        found = OverridesParser.create().parse_override(f"{key}={value}").value()
    except HydraException as error:
        raise UserError(f"Could not read {key}={value}. Write it as in tag(log,interval(1e-5,1e-3)).") from error
    if not isinstance(found, IntervalSweep):
        return None
    start = found.start or 0
    end = found.end or 0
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

    distributions = {key: _distribution(key, value) for key, value in space.items()}
    seed = (tuning.seed * 1_000_003 + len(jobs)) % 2**32
    at_random = optuna.samplers.RandomSampler(seed)
    with _quiet():
        guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=tuning.n_startup_trials)
        study = optuna.create_study(direction="maximize")
        for job, result in _finished(path, jobs):
            if (score := _dev_score(result)) is None:
                raise UserError(NO_DEV_SCORE.format(job_name(job)))
            params = {key: _parameter(distributions[key], job.overrides[key]) for key in space}
            study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=score))
        trials = list(jobs)
        for index in range(len(jobs), min(len(jobs) + count, tuning.n_trials)):
            for draw in range(GUIDED_DRAWS + RANDOM_DRAWS):
                study.sampler = guided if tuning.sampler == "tpe" and draw < GUIDED_DRAWS else at_random
                trial = study.ask(distributions)
                overrides = {key: _text(distributions[key], trial.params[key]) for key in space}
                if all(overrides != job.overrides for job in trials):
                    break
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                break
            trials.append(Job(folder=str(index), overrides=overrides))
    return trials[len(jobs) :]


def best_trial(path: Path) -> str | None:
    """A line about it, if the sweep is tuned and any trial has finished."""
    sweep = read_sweep(path)
    scored = [(job, result) for job, result in _finished(path, sweep.jobs) if sweep.space and "dev" in result.metrics]
    if not scored:
        return None
    job, result = max(scored, key=lambda each: _dev_score(each[1]) or 0)
    score = score_text(_tuned_score(result), _dev_score(result))
    return f"Best trial: {job_name(job)}, with a dev score of {score}: {quoted(result.prompt)}"


def _finished(path: Path, jobs: Sequence[Job]) -> list[tuple[Job, Result]]:
    return [(job, result) for job in jobs if (result := read_outcome(path, job).finished)]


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
