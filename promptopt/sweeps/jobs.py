"""One job of a sweep, run in this process or in one that a launcher started."""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from promptopt.config.compose import compose
from promptopt.config.overrides import Overrides, render
from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals, holding
from promptopt.runs.folder import RunFolder
from promptopt.runs.storage import write_atomically
from promptopt.workflows.splits import read_new_run

log = logging.getLogger(__name__)

# A job that is asked to stop has this long to save its checkpoint.
STOP_SECONDS = 60


class JobRequest(NamedTuple):
    """All that a job is told. `changes` are those of `overrides` that apply to a run that has begun."""

    folder: Path
    cwd: Path
    overrides: Overrides
    changes: Overrides
    threads: int | None

    @property
    def log_file(self) -> Path:
        return self.folder.parent / "logs" / f"{self.folder.name}.log"

    @property
    def error_file(self) -> Path:
        """A job in another process leaves this file when it ends, and leaves it empty if it succeeded."""
        return self.log_file.with_suffix(".error")

    def error(self, crash: object) -> str | None:
        """Return the error of a job whose process has ended. `crash` is what its launcher knows of that."""
        # Listing the folder makes a network drive notice another node's file.
        if self.error_file in self.error_file.parent.iterdir():
            return self.error_file.read_text(encoding="utf-8") or None
        return f"The job crashed ({crash}). Its log is {self.log_file}."


def attempt(request: JobRequest, show_progress: bool) -> str | None:
    """Run or resume the job, and return its error, if any."""
    with holding():
        from promptopt.workflows.starting import resume, start

    folder = RunFolder(request.folder)
    overrides = request.overrides | {"run.dir": render(str(folder.path).replace("${", "\\${"))}
    try:
        with chdir(request.cwd if request.cwd.is_dir() else "."):
            if folder.manifest_file.exists():
                resume(folder, request.changes, show_progress)
            else:
                start(*read_new_run(compose(overrides, in_sweep=True), overrides), show_progress)
    except (UserError, RunError) as error:
        return str(error)
    except Exception as error:
        log.exception("The job failed.")
        return f"{type(error).__name__}: {error}"
    return None


def work(request: JobRequest) -> None:
    """Run the job in a process that does nothing else, and leave its log and its error in the sweep's folder."""
    if not request.log_file.parent.is_dir():
        raise RunError(f"This node cannot see {request.folder.parent}. Put hydra.sweep.dir on a shared drive.")
    if request.threads:  # torch, which reads these, is yet to be imported
        os.environ.update(OMP_NUM_THREADS=str(request.threads), MKL_NUM_THREADS=str(request.threads))
    request.log_file.touch(0o600)
    handler = logging.FileHandler(request.log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("promptopt").addHandler(handler)
    logging.getLogger("promptopt").setLevel(logging.INFO)
    log.info("Process %d, with %s threads", os.getpid(), request.threads or "the default")
    try:
        with catching_signals():
            error = attempt(request, show_progress=False)
    except KeyboardInterrupt:
        error = "A signal or its time limit stopped it. `promptopt resume` goes on from there."
    log.info(error or "The job has finished.")
    write_atomically(request.error_file, error or "")


def work_on_slurm(request: JobRequest) -> None:
    # submitit's warning of the time limit would end the job with no checkpoint.
    signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
    work(request)


def work_for_parent() -> None:
    """The sweep sends the request on standard input, and closes that to stop the job, as it also does by dying."""

    def stop_when_input_closes() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(STOP_SECONDS)
        os._exit(1)

    request = TypeAdapter(JobRequest).validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=stop_when_input_closes, daemon=True).start()
    work(request)
