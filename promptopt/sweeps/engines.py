"""A sweep's `hydra` keys: where its jobs run, and what chooses them.

The keys are those of Hydra's plugins, but the engines are driven directly. The plugins end a sweep at its
first crash and pass every value through OmegaConf, and two of them pin releases that conflict with the rest.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from promptopt.config.overrides import Overrides, Value, parse, render, unquote
from promptopt.errors import UserError
from promptopt.extras import require
from promptopt.models.keys import check_no_secret
from promptopt.settings import Section

log = logging.getLogger(__name__)

MAX_JOBS = 10_000
LAUNCHER, SWEEPER, SAMPLER = "hydra/launcher", "hydra/sweeper", "hydra/sweeper/sampler"
PARAMS, SBATCH = "hydra.sweeper.params", "hydra.launcher.additional_parameters"
# These are written into a batch script.
Line = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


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
    name, prefix = keys.get(group, "basic"), group.replace("/", ".") + "."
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
