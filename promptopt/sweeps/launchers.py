"""Where a sweep's jobs run. Under an engine, each has a process of its own, so that a crash costs that job alone."""

import gc
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.models.cluster import connected, live_nodes, usable_cores
from promptopt.runs.storage import private
from promptopt.sweeps import jobs
from promptopt.sweeps.engines import OnRay, OnSlurm, Parallel, Submitted
from promptopt.sweeps.jobs import JobRequest, attempt

# A launcher yields each job with its error as it ends. Closing it stops the remaining jobs at a checkpoint.
Endings = Generator[tuple[JobRequest, str | None]]
# This is told Slurm's id for each job, by the job's index.
NoteIds = Callable[[dict[int, str]], None]
# Optuna learns only between batches, so a cluster is not given every trial at once.
CLUSTER_WIDTH = 4
# A default-sized task LM, the policy and torch, with room to spare.
JOB_BYTES = 4 * 2**30
# How long stopped jobs have to save their checkpoints.
STOP_SECONDS = 60
USUAL_CPUS = 4
POLL_SECONDS = 0.2
SLURM_POLL_SECONDS = 5
# submitit takes these under their own names, and the rest as `slurm_NAME`.
GENERIC = {"timeout_min", "cpus_per_task", "gpus_per_node", "mem_gb", "name"}
GPUS = "CUDA_VISIBLE_DEVICES"


def connection(options: Parallel | None) -> AbstractContextManager[None]:
    """This stays open for all of a sweep's launches."""
    return (
        connected(options.address, "hydra.launcher.ray.init.address") if isinstance(options, OnRay) else nullcontext()
    )


def launch(options: Parallel | None, requests: Sequence[JobRequest], note_ids: NoteIds) -> Endings:
    if isinstance(options, OnRay):
        return _on_ray(options, requests)
    if isinstance(options, Submitted):
        return _on_submitit(options, requests, note_ids)
    return _on_joblib(options, requests) if options else _in_this_process(requests)


def width(options: Parallel | None) -> int:
    """How many jobs to have ready at a time."""
    if options is None:
        return 1
    remote = isinstance(options, OnSlurm) or (isinstance(options, OnRay) and options.address)
    return options.n_jobs or (CLUSTER_WIDTH if remote else local_jobs())


def _in_this_process(requests: Sequence[JobRequest]) -> Endings:
    for request in requests:
        request.announce()
        yield request, attempt(request)
        gc.collect()  # the last job's models should go before the next one's load


def cores() -> int:
    with suppress(OSError, ValueError):  # a container's quota, unless it is `max`
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return max(1, min(usable_cores(), quota // period))
    return usable_cores()


def memory() -> int:
    physical = int(psutil.virtual_memory().total)
    with suppress(OSError, ValueError):
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical


def local_jobs(threads: int = 1) -> int:
    return max(1, min(cores() // threads, memory() // JOB_BYTES))


def local_shares(count: int, n_jobs: int | None, threads: int | None = None) -> tuple[int, int]:
    """How many of `count` jobs run at once, and the threads of each."""
    jobs = min(count, n_jobs or local_jobs(threads or 1))
    return jobs, threads or max(1, cores() // jobs)


def _on_joblib(options: Parallel, requests: Sequence[JobRequest]) -> Endings:
    """Each of joblib's threads tends a process, since its own pool of processes fails whole if one dies."""
    import joblib

    count, threads = local_shares(len(requests), options.n_jobs)
    processes = _Processes(threads)
    pool = joblib.Parallel(count, backend="threading", batch_size=1, return_as="generator_unordered")
    errors = None
    try:
        errors = pool(joblib.delayed(processes.run)(request) for request in requests)
        for ended in errors:  # noqa: UP028 (`yield from` would close joblib's generator before the jobs stop)
            yield ended
    finally:
        processes.stop()
        if errors is not None:
            with warnings.catch_warnings(action="ignore"):  # joblib warns of results that were never collected
                errors.close()


class _Processes:
    """The processes of the jobs that are running."""

    def __init__(self, threads: int) -> None:
        self._command = [
            sys.executable,
            "-P",
            "-c",
            f"import {jobs.__name__} as jobs; jobs.work_for_parent()",
            str(threads),
        ]
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def run(self, request: JobRequest) -> tuple[JobRequest, str | None]:
        with self._lock, open(request.log_file, "ab", opener=private) as log:
            if self._stopped:
                return request, None
            request.announce()
            # In a group of its own, a job gets one request to stop, and not the terminal's Ctrl-C as well.
            process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0)
            self._running.add(process)
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(request.model_dump_json().encode() + b"\n")
                process.stdin.flush()
        code = process.wait()
        with self._lock:
            self._running.remove(process)
            _ask_to_stop(process)
        return request, jobs.error_of(request, f"killed by signal {-code}" if code < 0 else f"exit code {code}")

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running = list(self._running)
            for process in running:
                _ask_to_stop(process)
        deadline = time.monotonic() + STOP_SECONDS
        try:
            for process in running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            for process in running:
                process.kill()


def _ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()


def _polled(
    requests: Sequence[JobRequest],
    limit: int,
    submit: Callable[[Sequence[JobRequest]], list[Any]],
    describe: Callable[[Any], str],
    cancel: Callable[[Any], None],
    is_slurm: bool = False,
) -> Endings:
    """Keep up to `limit` jobs running. `submit` gives handles that have `done`, and `describe` explains a crash."""
    waiting = deque(requests)
    running: dict[Any, JobRequest] = {}
    try:
        while waiting or running:
            if batch := [waiting.popleft() for _ in range(min(len(waiting), limit - len(running)))]:
                with _hidden_from_ctrl_c():
                    running.update(zip(submit(batch), batch, strict=True))
                for request in batch:
                    request.announce()
            for handle in [handle for handle in running if handle.done()]:
                request = running.pop(handle)
                yield request, jobs.error_of(request, describe(handle))
            if running:
                time.sleep(SLURM_POLL_SECONDS if is_slurm else POLL_SECONDS)
    finally:
        for handle in running:
            cancel(handle)
        deadline = time.monotonic() + STOP_SECONDS
        while not is_slurm and time.monotonic() < deadline and not all(handle.done() for handle in running):
            time.sleep(POLL_SECONDS)


def _on_ray(options: OnRay, requests: Sequence[JobRequest]) -> Endings:
    import ray

    limit, cpus, gpus = _needs(options, len(requests))
    task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=0)(jobs.work)
    references: dict[Future[None], Any] = {}

    def submit(batch: Sequence[JobRequest]) -> list[Future[None]]:
        fresh = {reference.future(): reference for reference in (task.remote(request, cpus) for request in batch)}
        references.update(fresh)
        return list(fresh)

    def describe(ended: Future[None]) -> str:
        error = getattr(ended.exception(), "cause", ended.exception())
        return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]

    return _polled(requests, limit, submit, describe, lambda future: ray.cancel(references[future]))


def _needs(options: OnRay, count: int) -> tuple[int, int, float]:
    """How many jobs are handed to Ray at once, and the CPUs and GPUs of each."""
    nodes = live_nodes()
    gpus = int(any(node.gpus and node.cpus for node in nodes)) if options.num_gpus is None else options.num_gpus
    # The CPUs that each node could give a job without leaving GPUs idle.
    offers = [node.cpus // max(1, int(node.gpus / gpus) if gpus else 1) for node in nodes if node.gpus >= gpus]
    if options.address:
        limit = options.n_jobs or count
        cpus = min([USUAL_CPUS, *filter(None, offers)])
    else:
        limit, cpus = local_shares(count, options.n_jobs, options.num_cpus)
    cpus = options.num_cpus or max(1, min(cpus, max(offers, default=1)))
    if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes):
        raise UserError(
            f"No Ray node has {cpus} CPUs and {gpus:g} GPUs for a job. "
            "Lower hydra.launcher.ray.remote.num_cpus or hydra.launcher.ray.remote.num_gpus."
        )
    return limit, cpus, gpus


def _on_submitit(options: Submitted, requests: Sequence[JobRequest], note_ids: NoteIds) -> Endings:
    is_slurm = isinstance(options, OnSlurm)
    limit = len(requests)
    threads = options.cpus_per_task
    if not is_slurm:  # The local executor starts whatever it is given at once.
        limit, threads = local_shares(len(requests), options.n_jobs, threads)
    # The folder is new each time, so that no job can pick up an old pickle.
    folder = requests[0].log_file.parent / f"submitit-{secrets.token_hex(4)}"

    def submit(batch: Sequence[JobRequest]) -> list[Any]:
        submitted = _submit(options, folder, batch, threads)
        if is_slurm:
            note_ids({request.index: job.job_id for request, job in zip(batch, submitted, strict=True)})
        return submitted

    def cancel(job: Any) -> None:
        if is_slurm:
            job.cancel(check=False)
        elif not job.done():
            # A local job's id is that of the process that controls it, which passes SIGTERM on.
            # Its `cancel` would kill the job within a second, too soon for a checkpoint.
            with suppress(ProcessLookupError):
                os.kill(int(job.job_id), signal.SIGTERM)

    about = "submitit's job {}, whose output is in {}"
    return _polled(requests, limit, submit, lambda job: about.format(job.job_id, folder), cancel, is_slurm)


def _submit(options: Submitted, folder: Path, requests: Sequence[JobRequest], threads: int | None) -> list[Any]:
    import submitit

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
        return executor.map_array(work, requests, [threads] * len(requests))
    except (RuntimeError, OSError) as error:
        raise RunError(f"Could not submit the jobs: {error}") from error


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


@contextmanager
def _hidden_from_ctrl_c() -> Iterator[None]:
    """Delay Ctrl-C until the submitted jobs are recorded. Their processes never see it, so only we end them."""
    with holding():
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
