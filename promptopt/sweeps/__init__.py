"""Sweeps: a run for each combination of values, or for each that Optuna picks. A failed job does not stop the rest."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from promptopt.config.compose import check_sweep, choices, compose, resolve_path
from promptopt.config.overrides import Overrides, from_arguments, updated
from promptopt.errors import UserError
from promptopt.interrupts import holding
from promptopt.report.sweeps import sweep_table
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Job, Sweep
from promptopt.runs.storage import to_json, write_atomically, writing
from promptopt.runs.sweep import SWEEP_FILE, job_name, read_sweep
from promptopt.settings import WorkerSettings
from promptopt.sweeps.engines import (
    MAX_JOBS,
    NO_DEV_SCORE,
    Engines,
    OnRay,
    OnSlurm,
    best_trial,
    changed,
    extremes,
    interval,
    next_trials,
    part,
    read_engines,
)
from promptopt.sweeps.jobs import LOGS, JobRequest
from promptopt.sweeps.launchers import connection, launch, width
from promptopt.workflows.splits import read_splits, template_slots

log = logging.getLogger(__name__)


def plan_sweep(overrides: Overrides) -> Path:
    """Check every job's settings, and write the sweep's folder."""
    path, sweep, engines = _planned(overrides)
    with locked(path):
        check_unused(path)
        _save(path, sweep)
    log.info("Saving %d jobs in %s", engines.tuning.n_trials if engines.tuning else len(sweep.jobs), path)
    return path


def planned_jobs(overrides: Overrides) -> list[tuple[str, Overrides]]:
    """Each job's name and settings. Of Optuna's jobs, only the first are known in advance."""
    _, sweep, _ = _planned(overrides)
    return [(job_name(job), from_arguments(sweep.overrides) | job.overrides) for job in sweep.jobs]


def _planned(overrides: Overrides) -> tuple[Path, Sweep, Engines]:
    keys, overrides = part(overrides)
    if "run.dir" in overrides:
        raise UserError("A sweep has many runs, so run.dir does not apply. Set hydra.sweep.dir instead.")
    named = keys.pop("hydra.sweep.dir", None)
    path = resolve_path(named) if named else fresh_path("sweep")
    engines = read_engines(keys)
    if not engines.tuning and (spans := [key for key, value in overrides.items() if interval(key, value)]):
        raise UserError(f"{spans[0]} is an interval. Add hydra/sweeper=optuna, or list the values to try.")
    options = {key: (extremes if engines.tuning else choices)(key, value) for key, value in overrides.items()}
    if not all(options.values()):
        raise UserError(f"A sweep must have from 1 to {MAX_JOBS:,} jobs.")
    swept = {key: each for key, each in options.items() if len(each) > 1}
    common = {key: each[0] for key, each in options.items() if len(each) == 1}
    sweep = Sweep(cwd=str(Path.cwd()), overrides=_listed(common), jobs=[], hydra=keys)
    if engines.tuning:
        if not swept:
            raise UserError("Optuna has nothing to tune. Give a key some room, as in learner.lr='interval(1e-5,1e-3)'.")
        first = common | {key: each[0] for key, each in swept.items()}
        ends = [first | {key: value} for key, each in swept.items() for value in each]
        check_sweep(ends)
        _check(ends, engines)
        sweep = sweep.model_copy(update={"space": {key: overrides[key] for key in swept}})
        jobs = _next_trials(path, sweep, engines)
    else:
        jobs = _grid(swept)
        check_sweep([common | job.overrides for job in jobs])
    _check((common | job.overrides for job in jobs), engines)
    if engines.tuning and not read_splits(compose(common | jobs[0].overrides, in_sweep=True)).splits.dev:
        raise UserError(NO_DEV_SCORE.format(job_name(jobs[0])))
    return path, sweep.model_copy(update={"jobs": jobs}), engines


def run_and_show_sweep(path: Path, changes: Overrides) -> int:
    """Run or resume whatever is unfinished, print the table, and return the exit code."""

    def show(last_line: str) -> None:
        print("\n\n".join(filter(None, [sweep_table(path), best_trial(path), last_line])))

    try:
        with holding():
            import torch  # noqa: F401
        succeeded = _run_sweep(path, changes)
    except KeyboardInterrupt:
        show(f"To finish the sweep: promptopt resume {path}")
        raise
    show(f"Saved in {path}")
    return 0 if succeeded else 1


def _run_sweep(path: Path, changes: Overrides) -> bool:
    from promptopt.workflows.starting import check_resumable, settings_to_resume

    keys, changes = part(changes)
    check_resumable(changes)
    path = path.absolute()
    with locked(path):
        sweep = read_sweep(path)
        _check_stays_varied(sweep, changes)
        changes = updated(sweep.changes, changes)
        keys = changed(sweep.hydra, keys)
        common = updated(from_arguments(sweep.overrides), changes)
        engines = read_engines(keys)
        _check([common | sweep.jobs[0].overrides], engines)
        for folder in (RunFolder(path / job.folder) for job in sweep.jobs if changes and not job.error):
            if folder.manifest_file.exists():
                settings_to_resume(folder, changes)
        sweep = sweep.model_copy(update={"overrides": _listed(common), "hydra": keys, "changes": changes})
        due = [index for index, job in enumerate(sweep.jobs) if not _has_finished(path, job, changes)]
        if not due:
            log.info("Every job so far has already finished.")
        with connection(engines.launcher):
            sweep = _run(path, sweep, due, engines)
            while trials := _next_trials(path, sweep, engines):
                due = list(range(len(sweep.jobs), len(sweep.jobs) + len(trials)))
                sweep = sweep.model_copy(update={"jobs": [*sweep.jobs, *trials]})
                sweep = _run(path, sweep, due, engines)
        if succeeded := not any(job.error for job in sweep.jobs):
            _save(path, sweep.model_copy(update={"changes": {}}))
    return succeeded


def _run(path: Path, sweep: Sweep, due: Sequence[int], engines: Engines) -> Sweep:
    """Run some of the jobs, and save how each ends."""
    jobs = list(sweep.jobs)
    common = from_arguments(sweep.overrides)
    sweep = sweep.model_copy(update={"jobs": jobs})
    total = max(len(jobs), engines.tuning.n_trials if engines.tuning else 0)
    requests = [
        JobRequest(
            index=index,
            title=f"{job_name(jobs[index])} ({index + 1} of {total})",
            folder=path / jobs[index].folder,
            cwd=Path(sweep.cwd),
            overrides=common | jobs[index].overrides,
            changes=sweep.changes,
        )
        for index in due
    ]
    _save(path, sweep)
    if not requests:
        return sweep
    if engines.launcher:
        with writing(path / LOGS):
            (path / LOGS).mkdir(0o700, exist_ok=True)
            for request in requests:
                request.reply_file.unlink(missing_ok=True)

    def note_ids(ids: dict[int, str]) -> None:
        for index, slurm_id in ids.items():
            jobs[index] = jobs[index].model_copy(update={"slurm_id": slurm_id})
        _save(path, sweep)
        log.info("Slurm's ids for the jobs begin at %s. %s has them all.", ids[due[0]], SWEEP_FILE)

    with closing(launch(engines.launcher, requests, note_ids)) as endings:
        for request, error in endings:
            jobs[request.index] = jobs[request.index].model_copy(update={"error": error})
            _save(path, sweep)
            if engines.launcher and error:
                log.error("Job %s failed: %s", request.title, error)
            elif engines.launcher:
                log.info("Job %s has finished.", request.title)
    return sweep


def _grid(swept: dict[str, list[str]]) -> list[Job]:
    combinations = list(itertools.islice(itertools.product(*swept.values()), MAX_JOBS + 1))
    if len(combinations) > MAX_JOBS:
        raise UserError(f"A sweep must have from 1 to {MAX_JOBS:,} jobs.")
    return [Job(folder=str(i), overrides=dict(zip(swept, each, strict=True))) for i, each in enumerate(combinations)]


def _next_trials(path: Path, sweep: Sweep, engines: Engines) -> list[Job]:
    if engines.tuning is None:
        return []
    count = engines.tuning.n_jobs or width(engines.launcher)
    trials = next_trials(path, sweep.space, sweep.jobs, engines.tuning, count)
    if not trials and len(sweep.jobs) < engines.tuning.n_trials:
        log.info("Optuna finds nothing new to try after %d trials.", len(sweep.jobs))
    return trials


def _check(jobs: Iterable[Overrides], engines: Engines) -> None:
    for settings in (compose(job, in_sweep=True) for job in jobs):
        template_slots(settings.task)
        if settings.workers != WorkerSettings():  # importing the check loads torch, which is slow
            from promptopt.models.workers import check_workers

            check_workers(settings.workers)
        if settings.workers.name == "ray" and isinstance(engines.launcher, OnRay):
            raise UserError("hydra/launcher=ray gives its jobs the CPUs that workers=ray would wait for. Drop one.")
        shares_a_machine = not isinstance(engines.launcher, OnSlurm) and width(engines.launcher) > 1
        if settings.workers.name == "ray" and not settings.workers.address and shares_a_machine:
            raise UserError(
                "With workers=ray, each job would fill this machine with workers. "
                "Drop it, or set workers.address or hydra.launcher.n_jobs=1."
            )


def _check_stays_varied(sweep: Sweep, changes: Overrides) -> None:
    for key in (*sweep.jobs[0].overrides, *sweep.space):
        if key in changes or key.split(".")[0] in changes:
            raise UserError(f"This sweep compares values of {key}, so `resume` cannot give all its jobs one.")


def _has_finished(path: Path, job: Job, changes: Overrides) -> bool:
    from promptopt.workflows.starting import settings_to_resume

    with suppress(UserError):  # the job has not begun, or will report this itself
        return not job.error and settings_to_resume(RunFolder(path / job.folder), changes) is None
    return False


def _listed(overrides: Overrides) -> list[str]:
    return [f"{key}={value}" for key, value in overrides.items()]


def _save(path: Path, sweep: Sweep) -> None:
    write_atomically(path / SWEEP_FILE, to_json(sweep))
