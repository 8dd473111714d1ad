"""The folder of a run or a sweep: where each file lies, and who may write to it."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import ValidationError

from promptopt.errors import DamagedFile, UserError
from promptopt.runs.export import Export, ScopeExport
from promptopt.runs.records import Job, Manifest, Prediction, Record, Result, StepLog, Sweep
from promptopt.runs.storage import Stored, private, read_record, to_json, write_atomically, writing

LOCK = ".lock"
DATA = "run-data.json"
SWEEP_FILE = "sweep.json"
# A run writes these before its run.json.
FIRST_FILES = (DATA, "parent-prompt.json", "parent-predictions.jsonl", "pool.json", "teacher-prompt.json")
LEFTOVERS = (LOCK, *FIRST_FILES, *(f".{name}.partial" for name in (*FIRST_FILES, "run.json", SWEEP_FILE)))


def fresh_path(name: str) -> Path:
    name = re.sub(r"\W+", "_", name)[:40]
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(3)}"


def check_unused(path: Path) -> None:
    """Refuse a folder in which something would be lost. A process killed while starting leaves nothing such."""
    if path.exists() and not (path.is_dir() and _are_leftovers({entry.name for entry in path.iterdir()})):
        raise UserError(
            f"{path} already exists, and a run never overwrites anything. "
            f"Choose another folder, or if it holds a run, go on with: promptopt resume {path}"
        )


def _are_leftovers(names: set[str]) -> bool:
    """A run writes its data first and removes it last, so without that a file such as pool.json is the user's."""
    return names.issubset(LEFTOVERS) and (DATA in names or names.isdisjoint(FIRST_FILES))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process that writes to a folder. The system releases the lock if the process dies."""
    lock = FileLock(path / LOCK, blocking=False)
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(f"Another promptopt is running in {path}. Wait for it, or use another folder.") from error
    except OSError as error:
        raise UserError(f"Cannot use the folder {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.result_file = path / "result.json"
        self.previous_result_file = path / "previous-result.json"
        self.previous_export_file = path / "previous-prompt.json"
        self.export_file = path / "prompt.json"
        self.held_out_export_file = path / "held-out-prompt.json"
        self.parent_export_file = path / "parent-prompt.json"
        self.parent_predictions_file = path / "parent-predictions.jsonl"
        self.teacher_export_file = path / "teacher-prompt.json"
        self.scope_file = path / "scope.json"
        self.pool_file = path / "pool.json"
        self.prompt_file = path / "prompt.txt"
        self.steps_file = path / "metrics.jsonl"
        self.predictions_file = path / "predictions.jsonl"
        self.starting_predictions_file = path / "starting-predictions.jsonl"
        self.training_predictions_file = path / "training-predictions.jsonl"
        self.drafts_file = path / "drafts.jsonl"
        self.data_file = path / DATA
        self.replies_file = path / "replies.jsonl"
        self.checkpoints = path / "checkpoints"

    @property
    def first_files(self) -> list[Path]:
        """Those that a run writes before it has learned anything."""
        return [self.manifest_file, self.steps_file, *(self.path / name for name in FIRST_FILES)]

    @property
    def has_progress(self) -> bool:
        """Whether anything was learned or paid for."""
        return self.checkpoints.exists() or self.replies_file.exists() or self.export_file.exists()

    def manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            reason = "it has no run.json" if self.path.exists() else "there is no such folder"
            raise UserError(f"{self.path} is not a run: {reason}.")
        return read_record(self.manifest_file, Manifest)

    def result(self) -> Result:
        return self._outcome(self.result_file, Result)

    def finished_result(self) -> Result | None:
        result = self.result() if self.result_file.is_file() else None
        return result if result and result.stop_reason != "interrupted" else None

    def export(self) -> Export:
        return self._outcome(self.export_file, Export)

    def scope(self) -> ScopeExport | None:
        return read_record(self.scope_file, ScopeExport) if self.scope_file.is_file() else None

    def damaged_outcomes(self) -> list[Path]:
        """Those of the result and the export that an ended run should have whole, but has not."""
        damaged = []
        kinds: dict[Path, type[Record]] = {self.result_file: Result, self.export_file: Export}
        for file in kinds if self.result_file.is_file() else ():
            with suppress(DamagedFile):
                if file.is_file() and read_record(file, kinds[file]):
                    continue
            damaged.append(file)
        return damaged

    def lost_steps(self, taken: int) -> list[str]:
        """A warning, if the log lacks any of the steps that were taken."""
        lost = taken - sum(each.step <= taken for each in self.steps())
        warning = f"{self.steps_file} was cut short, and lacks {lost:,} of {taken:,} steps. Only the charts need them."
        return [warning] if lost > 0 else []

    def _outcome(self, file: Path, kind: type[Stored]) -> Stored:
        if not file.is_file():
            self.manifest()
            raise UserError(f"{self.path} has not finished. If it stopped, run: promptopt resume {self.path}")
        return read_record(file, kind)

    def steps(self) -> list[StepLog]:
        return _read_lines(self.steps_file, StepLog)

    def predictions(self, file: Path | None = None) -> list[Prediction]:
        return _read_lines(file or self.predictions_file, Prediction)

    def reopen(self) -> None:
        """Mark the run as unfinished. A finished result is kept beside its export; an interrupted one is not."""
        if not self.damaged_outcomes() and self.finished_result():
            write_atomically(self.previous_export_file, to_json(self.export().with_scope(None)))
            with writing(self.previous_result_file):
                self.result_file.replace(self.previous_result_file)
        with writing(self.result_file):
            self.result_file.unlink(missing_ok=True)

    def write_prompt(self, export: Export) -> None:
        """The scope check holds embeddings of the user's rows, so it stays out of the file that users pass on."""
        if export.head and export.head.scope:
            write_atomically(self.scope_file, to_json(export.head.scope))
        write_atomically(self.export_file, to_json(export.with_scope(None)))
        write_atomically(self.prompt_file, export.prompt + "\n")

    def write_predictions(self, predictions: Iterable[Record], file: Path | None = None) -> None:
        rows = [each.model_dump(exclude_unset=True) for each in predictions]
        write_atomically(file or self.predictions_file, _lines(rows))

    def append_step(self, step: StepLog) -> None:
        append_lines(self.steps_file, [step.model_dump()])

    def drop_steps_after(self, step: int) -> None:
        """Forget the steps that a resumed run is about to take again."""
        write_atomically(self.steps_file, _lines(log.model_dump() for log in self.steps() if log.step <= step))


class RunInterrupted(KeyboardInterrupt):
    """A run was interrupted, and its folder holds the best prompt so far."""

    def __init__(self, folder: RunFolder, cause: KeyboardInterrupt) -> None:
        super().__init__(f"The best prompt so far is in {folder.path}")
        self.folder = folder
        self.exit_code = getattr(cause, "exit_code", 130)


def is_sweep(path: Path) -> bool:
    return (path / SWEEP_FILE).is_file()


def read_sweep(path: Path) -> Sweep:
    return read_record(path / SWEEP_FILE, Sweep)


def read_jobs(path: Path) -> list[Job]:
    """Return a sweep's jobs with their results. A job whose result cannot be read counts as failed."""
    jobs = read_sweep(path).jobs
    for job in jobs:
        folder = RunFolder(path / job.folder)
        try:
            job.result = folder.result() if job.error is None and folder.result_file.exists() else None
        except (UserError, OSError) as error:
            job.error = str(error)
    return jobs


def append_lines(path: Path, rows: Iterable[object]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8", opener=private) as file:
            file.write(_lines(rows))


def _lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _read_lines(file: Path, kind: type[Stored]) -> list[Stored]:
    # A kill can cut the last line short, so only lines that end in a newline count.
    lines = file.read_bytes().split(b"\n")[:-1] if file.is_file() else []
    try:
        return [kind.model_validate_json(line) for line in lines]
    except ValidationError as error:
        raise UserError(f"{file} is damaged. Move it away; the prompt and its scores do not need it.") from error
