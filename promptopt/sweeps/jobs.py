"""One job of a sweep, run in this process or in one that a launcher started."""

import logging
import os
import signal
import sys
import threading
from contextlib import chdir
from pathlib import Path
from typing import Literal

from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, render
from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals, holding
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Record
from promptopt.runs.storage import read_record, to_json, write_atomically
from promptopt.workflows.splits import read_new_run

log = logging.getLogger(__name__)

LOGS = "logs"


class JobRequest(Record):
    """All that a job is told. `changes` are those of `overrides` that apply to a run that has begun."""

    index: int
    title: str
    folder: Path
    cwd: Path
    overrides: Overrides
    changes: Overrides

    @property
    def log_file(self) -> Path:
        return self.folder.parent / LOGS / f"{self.folder.name}.log"

    @property
    def reply_file(self) -> Path:
        return self.log_file.with_suffix(".json")

    def announce(self) -> None:
        log.info("Job %s", self.title)


class JobReply(Record):
    """How a job in another process ended. A crash leaves none."""

    format: Literal[2] = 2
    error: str | None


def attempt(request: JobRequest, show_progress: bool = True) -> str | None:
    """Run or resume the job, and return its error, if any."""
    with holding():
        from promptopt.workflows.starting import resume, start

    folder = RunFolder(request.folder)
    try:
        with chdir(request.cwd if request.cwd.is_dir() else "."):
            if folder.manifest_file.exists():
                resume(folder, request.changes, show_progress)
            else:
                run_dir = render(str(folder.path).replace("${", "\\${"))
                overrides = request.overrides | {"run.dir": run_dir}
                settings, loaded = read_new_run(compose(overrides, in_sweep=True), overrides)
                start(settings, loaded, show_progress)
    except (UserError, RunError) as error:
        log.error("The job failed: %s", error)
        return str(error)
    except Exception as error:
        log.exception("The job failed.")
        return f"{type(error).__name__}: {error}"
    return None


def work(request: JobRequest, threads: int | None) -> None:
    """Run the job in a process that does nothing else, and leave its log and reply in the sweep's folder."""
    if not request.log_file.parent.is_dir():
        raise RunError(f"This node cannot see {request.folder.parent}. Put hydra.sweep.dir on a shared drive.")
    if threads:  # torch, which reads these, is yet to be imported
        os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    request.log_file.touch(0o600)
    handler = logging.FileHandler(request.log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("promptopt").addHandler(handler)
    logging.getLogger("promptopt").setLevel(logging.INFO)
    log.info("Process %d, with %s threads", os.getpid(), threads or "the default")
    try:
        with catching_signals():
            error = attempt(request, show_progress=False)
    except KeyboardInterrupt:
        error = "A signal or its time limit stopped it. `promptopt resume` goes on from there."
    write_atomically(request.reply_file, to_json(JobReply(error=error)))


def error_of(request: JobRequest, otherwise: str) -> str | None:
    """The error of a job whose process has ended. `otherwise` is what the engine knows, for a crash."""
    # Listing the folder makes a network drive notice another node's file.
    if request.reply_file in request.reply_file.parent.iterdir():
        return read_record(request.reply_file, JobReply).error
    return f"The job crashed ({otherwise}). Its log is {request.log_file}."


def work_for_parent() -> None:
    """The sweep sends the request on standard input, and closes that to stop the job, as it also does by dying."""

    def stop_when_input_closes() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    request = JobRequest.model_validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    work(request, int(sys.argv[1]))
