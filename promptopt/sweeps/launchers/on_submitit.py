"""Jobs through submitit: a Slurm array, or processes on this machine."""

import os
import secrets
import signal
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import submitit

from promptopt.errors import RunError
from promptopt.interrupts import holding
from promptopt.sweeps import jobs
from promptopt.sweeps.engines import OnSlurm, Submitted
from promptopt.sweeps.jobs import JobRequest, Queued
from promptopt.sweeps.launchers.limits import STOP_SECONDS, local_shares

# submitit takes these under their own names, and the rest as `slurm_NAME`.
GENERIC = {"timeout_min", "cpus_per_task", "gpus_per_node", "mem_gb", "name"}
POLL_SECONDS, SLURM_POLL_SECONDS = 0.2, 5
GPUS = "CUDA_VISIBLE_DEVICES"


def launch(options: Submitted, requests: Sequence[JobRequest]) -> Generator[tuple[JobRequest, str | None] | Queued]:
    slurm = isinstance(options, OnSlurm)
    limit, threads = len(requests), options.cpus_per_task
    if not slurm:  # the local executor starts whatever it is given at once
        limit, threads = local_shares(len(requests), options.n_jobs, threads)
    # A new folder each time, so that no job can pick up an old pickle.
    folder = requests[0].log_file.parent / f"submitit-{secrets.token_hex(4)}"
    waiting = deque(requests)
    running: dict[Any, JobRequest] = {}
    try:
        while waiting or running:
            if batch := [waiting.popleft() for _ in range(min(len(waiting), limit - len(running)))]:
                with _hidden_from_ctrl_c():
                    running.update(zip(_submit(options, folder, batch, threads), batch, strict=True))
                if slurm:
                    yield Queued({request.index: job.job_id for job, request in running.items()})
            for job in [job for job in running if job.done()]:
                request = running.pop(job)
                yield request, jobs.error_of(request, f"submitit's job {job.job_id}, whose output is in {folder}")
            if running:
                time.sleep(SLURM_POLL_SECONDS if slurm else POLL_SECONDS)
    finally:
        _stop(list(running), slurm)


def _submit(options: Submitted, folder: Path, requests: list[JobRequest], threads: int | None) -> list[Any]:
    given = options.model_dump(exclude={"n_jobs"}, exclude_none=True)
    cluster = "slurm" if isinstance(options, OnSlurm) else "local"
    if cluster == "slurm" and options.n_jobs:
        given["array_parallelism"] = options.n_jobs
    if more := given.get("additional_parameters"):  # submitit writes True as a flag without a value
        given["additional_parameters"] = {key: value.lower() == "true" or value for key, value in more.items()}
    work = _work if cluster == "slurm" else partial(_work_locally, os.environ.get(GPUS), options.gpus_per_node)
    try:
        executor = submitit.AutoExecutor(folder, cluster=cluster)
        executor.update_parameters(**{k if k in GENERIC else f"slurm_{k}": v for k, v in given.items()})
        submitted = executor.map_array(work, requests, [threads] * len(requests))
    except (RuntimeError, OSError) as error:
        raise RunError(f"Could not submit the jobs: {error}") from error
    for request in requests:
        request.announce()
    return submitted


def _work(request: JobRequest, threads: int | None) -> None:
    # submitit's warning of the time limit would end the job with no checkpoint.
    signal.signal(signal.SIGUSR2, lambda *_: signal.raise_signal(signal.SIGTERM))
    jobs.work(request, threads)


def _work_locally(visible: str | None, count: int | None, request: JobRequest, threads: int | None) -> None:
    """submitit hides every GPU unless it is given a count. A job gets the sweep's GPUs, or the first `count`."""
    if visible is not None:
        os.environ[GPUS] = ",".join(visible.split(",")[:count])
    elif count is None:
        os.environ.pop(GPUS, None)
    _work(request, threads)


def _stop(running: list[Any], slurm: bool) -> None:
    for job in running:
        if slurm:
            job.cancel(check=False)
        elif not job.done():
            # A local job's id is that of the process that controls it, which passes SIGTERM on.
            # `cancel` would kill the job within a second, too soon for a checkpoint.
            with suppress(ProcessLookupError):
                os.kill(int(job.job_id), signal.SIGTERM)
    deadline = time.monotonic() + STOP_SECONDS
    while not slurm and time.monotonic() < deadline and not all(job.done() for job in running):
        time.sleep(POLL_SECONDS)


@contextmanager
def _hidden_from_ctrl_c() -> Iterator[None]:
    """Delay Ctrl-C until the submitted jobs are recorded. Their processes never see it, so only `_stop` ends them."""
    with holding():
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
