"""Sweeps: one run for each combination of values. A job that fails does not stop the others."""

import gc
import itertools
import logging
from contextlib import chdir
from pathlib import Path

from promptopt.app import values
from promptopt.app.config import choices, compose, resolve_path
from promptopt.app.overrides import Overrides, from_arguments
from promptopt.app.splits import read_splits, template_slots
from promptopt.errors import RunError, UserError
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Job, Sweep
from promptopt.runs.storage import to_json, write_atomically
from promptopt.runs.sweep import SWEEP_FILE, job_name, read_sweep

log = logging.getLogger(__name__)

MAX_JOBS = 10_000


def plan_sweep(overrides: Overrides) -> Path:
    """Check every job's settings, and write the sweep's folder."""
    overrides = dict(overrides)
    if "run.dir" in overrides:
        raise UserError("A sweep has many runs, so run.dir does not apply. Set hydra.sweep.dir instead.")
    named = overrides.pop("hydra.sweep.dir", None)
    path = resolve_path(named) if named else fresh_path("sweep")
    options = {key: choices(key, value) for key, value in overrides.items()}
    swept = {key: each for key, each in options.items() if len(each) > 1}
    common = {key: each[0] for key, each in options.items() if len(each) == 1}
    combinations = list(itertools.islice(itertools.product(*swept.values()), MAX_JOBS + 1))
    if len(combinations) > MAX_JOBS or not all(options.values()):
        raise UserError(f"A sweep must have from 1 to {MAX_JOBS:,} jobs.")
    jobs = [Job(folder=str(i), overrides=dict(zip(swept, each, strict=True))) for i, each in enumerate(combinations)]
    for job in jobs:
        template_slots(compose(common | job.overrides))
    sweep = Sweep(cwd=str(Path.cwd()), overrides=[f"{key}={value}" for key, value in common.items()], jobs=jobs)
    with locked(path):
        check_unused(path)
        write_atomically(path / SWEEP_FILE, to_json(sweep))
    log.info("Saving %d jobs in %s", len(jobs), path)
    return path


def run_sweep(path: Path, changes: Overrides) -> bool:
    """Run or resume whatever is unfinished, and say whether every job succeeded."""
    from promptopt.app.training import check_resumable, settings_to_resume

    check_resumable(changes)
    path = path.absolute()
    with locked(path):
        sweep = read_sweep(path)
        common = from_arguments(sweep.overrides) | changes
        compose(common | sweep.jobs[0].overrides)
        for folder in (RunFolder(path / job.folder) for job in sweep.jobs if changes and not job.error):
            if folder.manifest_file.exists():
                settings_to_resume(folder, changes)
        jobs = list(sweep.jobs)
        sweep = sweep.model_copy(update={"overrides": [f"{k}={v}" for k, v in common.items()], "jobs": jobs})
        for index, job in enumerate(jobs):
            log.info("Job %s (%d of %d)", job_name(job), index + 1, len(jobs))
            with chdir(sweep.cwd if Path(sweep.cwd).is_dir() else "."):
                error = _attempt(RunFolder(path / job.folder), common | job.overrides | changes, changes)
            jobs[index] = job.model_copy(update={"error": error})
            write_atomically(path / SWEEP_FILE, to_json(sweep))
            gc.collect()  # jobs share a process, and the last one's models should go before the next load
    return not any(job.error for job in jobs)


def _attempt(folder: RunFolder, overrides: Overrides, changes: Overrides) -> str | None:
    from promptopt.app import training

    try:
        if folder.manifest_file.exists():
            training.resume(folder, changes)
        else:
            settings = compose(overrides | {"run.dir": values.render(str(folder.path).replace("${", "\\${"))})
            training.start(settings, read_splits(settings))
    except (UserError, RunError) as error:
        log.error("The job failed: %s", error)
        return str(error)
    except Exception as error:
        log.exception("The job failed.")
        return f"{type(error).__name__}: {error}"
    return None
