"""Sweeps: a run for each combination of values, or for each that Optuna picks. A failed job does not stop the rest."""

import itertools
import logging
import math
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from promptopt.config.compose import choices, compose, compose_jobs, interpolated, interval, validated
from promptopt.config.overrides import Overrides, from_arguments, take_map, unquote, updated
from promptopt.errors import UserError, require
from promptopt.interrupts import holding
from promptopt.models.keys import check_no_secret
from promptopt.report.sweeps import sweep_table
from promptopt.runs.folder import SWEEP_FILE, RunFolder, check_unused, fresh_path, locked, read_jobs, read_sweep
from promptopt.runs.records import Job, Sweep
from promptopt.runs.storage import to_json, write_atomically, writing
from promptopt.settings import Section, Settings, WorkerSettings
from promptopt.sweeps.jobs import STOP_SECONDS, JobRequest
from promptopt.sweeps.launchers import LAUNCHERS, Launcher, OnRay, OnSlurm, Started
from promptopt.sweeps.tuning import MAX_JOBS, NO_DEV_SCORE, Tuning, best_trial
from promptopt.workflows.splits import read_splits, template_slots

log = logging.getLogger(__name__)

LAUNCHER = "hydra/launcher"
SWEEPER = "hydra/sweeper"


def plan_sweep(overrides: Overrides) -> tuple[Path, Sweep]:
    """Return the folder and the checked jobs of a new sweep. Of Optuna's jobs, only the first are known in advance."""
    keys, overrides = _parted(overrides)
    if "run.dir" in overrides:
        raise UserError("A sweep has many runs, so run.dir does not apply. Set hydra.sweep.dir instead.")
    named = keys.pop("hydra.sweep.dir", None)
    launcher, tuning = _engines(keys)
    if not tuning and (spans := [key for key, value in overrides.items() if interval(key, value)]):
        raise UserError(f"{spans[0]} is an interval. Add hydra/sweeper=optuna, or list the values to try.")
    options = {key: choices(key, value) for key, value in overrides.items()}
    if not 1 <= math.prod(map(len, options.values())) <= (math.inf if tuning else MAX_JOBS):
        raise UserError(f"A sweep must have from 1 to {MAX_JOBS:,} jobs.")
    swept = {key: each for key, each in options.items() if len(each) > 1}
    first = {key: each[0] for key, each in options.items()}
    common = [f"{key}={value}" for key, value in first.items() if key not in swept]
    sweep = Sweep(cwd=str(Path.cwd()), overrides=common, jobs=[], hydra=keys)
    if tuning is None:
        for index, values in enumerate(itertools.product(*swept.values())):
            sweep.jobs.append(Job(folder=str(index), overrides=dict(zip(swept, values, strict=True))))
    elif swept:
        sweep.space = {key: overrides[key] for key in swept}
        sweep.jobs = tuning.next_trials(sweep.space, [], launcher.width())
    else:
        raise UserError("Optuna has nothing to tune. Give a key some room, as in learner.lr='interval(1e-5,1e-3)'.")
    # Each value that Optuna could choose later must pass the checks too.
    later = [first | {key: value} for key in sweep.space for value in swept[key]]
    checked = compose_jobs([*later, *(overrides_of_job(sweep, job) for job in sweep.jobs)])
    _check(checked, launcher)
    if tuning and not read_splits(checked[-1]).splits.dev:
        raise UserError(NO_DEV_SCORE.format(sweep.jobs[-1].name))
    return Path(interpolated(named)).expanduser() if named else fresh_path("sweep"), sweep


def overrides_of_job(sweep: Sweep, job: Job) -> Overrides:
    return from_arguments(sweep.overrides) | job.overrides


def start_sweep(overrides: Overrides) -> int:
    path, sweep = plan_sweep(overrides)
    with locked(path):
        check_unused(path)
        _save(path, sweep)
    log.info("Saving the sweep in %s", path)
    return resume_sweep(path, {})


def resume_sweep(path: Path, changes: Overrides) -> int:
    """Run whatever is unfinished, print the table, and return the exit code."""

    def show(last_line: str) -> None:
        jobs = read_jobs(path)
        best = best_trial(jobs) if read_sweep(path).space else None
        print("\n\n".join(filter(None, [sweep_table(jobs), best, last_line])))

    try:
        with locked(path):
            succeeded = _finish(path.absolute(), changes)
    except KeyboardInterrupt:
        show(f"To finish the sweep: promptopt resume {path}")
        raise
    show(f"Saved in {path}")
    return 0 if succeeded else 1


def _finish(path: Path, changes: Overrides) -> bool:
    with holding():
        from promptopt.workflows.starting import check_resumable, settings_to_resume

    def is_due(job: Job) -> bool:
        folder = RunFolder(path / job.folder)
        try:
            return bool(job.error or not folder.manifest_file.exists() or settings_to_resume(folder, sweep.changes))
        except UserError:
            # A refused change stops the whole sweep. A damaged job reports that itself.
            if sweep.changes:
                raise
            return True

    keys, changes = _parted(changes)
    check_resumable(changes)
    sweep = _changed(read_sweep(path), keys, changes)
    launcher, tuning = _engines(sweep.hydra)
    _check([compose(overrides_of_job(sweep, sweep.jobs[0]), in_sweep=True)], launcher)
    if not (due := list(filter(is_due, sweep.jobs))):
        log.info("Every job so far has already finished.")
    with launcher.connection():
        _run(path, sweep, due, launcher)
        while tuning and (trials := tuning.next_trials(sweep.space, read_jobs(path), launcher.width())):
            sweep.jobs += trials
            _run(path, sweep, trials, launcher)
    if tuning and len(sweep.jobs) < tuning.n_trials:
        log.info("Optuna finds nothing new to try after %d trials.", len(sweep.jobs))
    if succeeded := not any(job.error for job in sweep.jobs):
        sweep.changes = {}
        _save(path, sweep)
    return succeeded


def _run(path: Path, sweep: Sweep, due: Sequence[Job], launcher: Launcher) -> None:
    """Keep as many jobs running as the launcher takes, and save how each ends."""
    _save(path, sweep)
    limit, threads = launcher.share(len(due)) if due else (0, None)
    waiting = list(due)
    running: list[tuple[Job, Started]] = []
    try:
        while waiting or running:
            if batch := [waiting.pop(0) for _ in range(min(len(waiting), limit - len(running)))]:
                requests = [_request(path, sweep, job, threads) for job in batch]
                # Ctrl-C waits until the jobs are on record, so that none is left running.
                with holding():
                    running += zip(batch, launcher.start(requests), strict=True)
                    for job, started in running:
                        job.slurm_id = started.slurm_id or job.slurm_id
                    _save(path, sweep)
            ended = [each for each in running if each[1].done()]
            for job, started in ended:
                running.remove((job, started))
                job.error = started.error()
                _save(path, sweep)
                if job.error:
                    log.error("Job %s failed: %s", job.name, job.error)
                else:
                    log.info("Job %s has finished.", job.name)
            time.sleep(0 if ended else launcher.poll_seconds)
    finally:
        for _, started in running:
            started.stop()
        deadline = time.monotonic() + STOP_SECONDS
        while time.monotonic() < deadline and not all(each.slurm_id or each.done() for _, each in running):
            time.sleep(launcher.poll_seconds)


def _request(path: Path, sweep: Sweep, job: Job, threads: int | None) -> JobRequest:
    """Announce a job, and make its files ready."""
    log.info("Job %s (%d of %d)", job.name, sweep.jobs.index(job) + 1, len(sweep.jobs))
    request = JobRequest(path / job.folder, Path(sweep.cwd), overrides_of_job(sweep, job), sweep.changes, threads)
    with writing(request.log_file):
        request.log_file.parent.mkdir(0o700, exist_ok=True)
        request.error_file.unlink(missing_ok=True)
    return request


def _parted(overrides: Overrides) -> tuple[Overrides, Overrides]:
    """Return the `hydra` keys, and the rest. The entries of `hydra.sweeper.params` are among the rest."""
    overrides, params = take_map(overrides, "hydra.sweeper.params")
    own = {key: value for key, value in overrides.items() if re.match(r"hydra[./]", key)}
    for key in sorted(params.keys() & overrides.keys()):
        log.warning("hydra.sweeper.params.%s takes the place of %s.", key, key)
    return own, {key: value for key, value in overrides.items() if key not in own} | params


def _changed(sweep: Sweep, keys: Overrides, changes: Overrides) -> Sweep:
    """Apply the settings of a `resume`. Another launcher does not inherit the last one's options."""
    for key in sweep.jobs[0].overrides:
        if key in changes or key.split(".")[0] in changes:
            raise UserError(f"This sweep compares values of {key}, so `resume` cannot give all its jobs one.")
    if keys.get(SWEEPER) not in (None, sweep.hydra.get(SWEEPER, "basic")):
        raise UserError(f"{SWEEPER} cannot change in a sweep that has begun. Start a new sweep.")
    if keys.get(LAUNCHER) not in (None, sweep.hydra.get(LAUNCHER)):
        sweep.hydra = {key: value for key, value in sweep.hydra.items() if not key.startswith("hydra.launcher.")}
    sweep.hydra |= keys
    sweep.changes = updated(sweep.changes, changes)
    sweep.overrides = list(map("=".join, updated(from_arguments(sweep.overrides), sweep.changes).items()))
    return sweep


def _engines(keys: Overrides) -> tuple[Launcher, Tuning | None]:
    """Return the launcher and any tuning that the `hydra` keys name."""
    keys = {key.replace(f"{SWEEPER}/", "hydra.sweeper."): unquote(value) for key, value in keys.items()}
    for key, value in keys.items():
        check_no_secret(key, value)
        if key not in (LAUNCHER, SWEEPER) and not key.startswith(("hydra.launcher.", "hydra.sweeper.")):
            raise UserError(f"{key} has no effect here. docs/how-to/scale.md lists the keys that a sweep takes.")
    others, sbatch = take_map(keys, name := "hydra.launcher.additional_parameters")
    given = {**others, name: sbatch} if sbatch else others
    tuning = _chosen(given, SWEEPER, {"basic": Section, "optuna": Tuning})
    return _chosen(given, LAUNCHER, LAUNCHERS), tuning if isinstance(tuning, Tuning) else None


def _chosen(keys: Mapping[str, Any], group: str, kinds: Mapping[str, type[Section]]) -> Any:
    name = keys.get(group, "basic")
    prefix = group.replace("/", ".") + "."
    if name not in kinds:
        raise UserError(f"There is no {group} {name!r}. Choose from: {', '.join(kinds)}.")
    given = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    known = [field.alias or key for key, field in kinds[name].model_fields.items()]
    if unknown := [key for key in given if key not in known]:
        fix = f"Its keys are: {', '.join(known)}." if known else f"Set {group} to one of: {', '.join(list(kinds)[1:])}."
        raise UserError(f"{group}={name} has no setting {prefix}{unknown[0]}. {fix}")
    if package := getattr(kinds[name], "package", None):
        require(package, f"{group}={name}")
    return validated(kinds[name], {key: value for key, value in given.items() if value != "null"}, prefix)


def _check(jobs: Iterable[Settings], launcher: Launcher) -> None:
    shares_a_machine = not isinstance(launcher, OnSlurm) and launcher.width() > 1
    for settings in jobs:
        template_slots(settings.task)
        if settings.workers != WorkerSettings():  # importing the check loads torch, which is slow
            from promptopt.models.workers import check_workers

            check_workers(settings.workers)
        if settings.workers.name == "ray" and isinstance(launcher, OnRay):
            raise UserError("hydra/launcher=ray gives its jobs the CPUs that workers=ray would wait for. Drop one.")
        if settings.workers.name == "ray" and not settings.workers.address and shares_a_machine:
            raise UserError(
                "With workers=ray, each job would fill this machine with workers. "
                "Drop it, or set workers.address or hydra.launcher.n_jobs=1."
            )


def _save(path: Path, sweep: Sweep) -> None:
    write_atomically(path / SWEEP_FILE, to_json(sweep))
