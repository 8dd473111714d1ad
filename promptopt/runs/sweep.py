"""A sweep's folder: its jobs, and how far each one got."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import visible
from promptopt.runs.records import Job, Result, Sweep
from promptopt.runs.storage import read_record

SWEEP_FILE = "sweep.json"


@dataclass(frozen=True)
class JobOutcome:
    """How far a job got. `error` is its own, or the reason why its result cannot be read."""

    job: Job
    result: Result | None
    error: str | None

    @property
    def finished(self) -> Result | None:
        return self.result if self.result and self.result.stop_reason != "interrupted" else None


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def read_sweep(path: Path) -> Sweep:
    return read_record(path / SWEEP_FILE, Sweep)


def read_outcome(sweep_path: Path, job: Job) -> JobOutcome:
    folder = RunFolder(sweep_path / job.folder)
    try:
        return JobOutcome(
            job, folder.result() if job.error is None and folder.result_file.exists() else None, job.error
        )
    except (UserError, OSError) as error:
        return JobOutcome(job, None, str(error))


def job_name(job: Job) -> str:
    return f"{visible(job.folder)} {assignments(job.overrides)}".rstrip()


def assignments(overrides: Mapping[str, str]) -> str:
    return visible(" ".join(f"{key}={value}" for key, value in overrides.items()))
