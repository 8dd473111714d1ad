"""Where a sweep's jobs run. Each launcher is one class, whose fields are its keys under `hydra.launcher`.

The keys are those of Hydra's plugins, which are not used. They end a sweep at its first crash and pass every value
through OmegaConf, and two of them pin releases that conflict with the rest.
"""

import gc
import json
import math
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import psutil
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from promptopt.config.overrides import parse
from promptopt.errors import RunError, UserError
from promptopt.interrupts import holding
from promptopt.models.cluster import connected, live_nodes, usable_cores
from promptopt.runs.storage import private
from promptopt.settings import Section
from promptopt.sweeps import jobs
from promptopt.sweeps.jobs import JobRequest

# Optuna learns only between batches, so a cluster is not given every trial at once.
CLUSTER_WIDTH = 4
# A default-sized task LM, the policy and torch, with room to spare.
JOB_BYTES = 4 * 2**30
USUAL_CPUS = 4
GPUS = "CUDA_VISIBLE_DEVICES"
# These are written into a batch script.
Line = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


class Started(NamedTuple):
    """A job that a launcher has started. `stop` asks it to end at a checkpoint, and `error` is for one that is done."""

    done: Callable[[], bool]
    stop: Callable[[], object]
    error: Callable[[], str | None]
    slurm_id: str | None = None


class Launcher(Section):
    """`basic` runs the jobs in this process, one after another. The others give each job a process of its own."""

    package: ClassVar[str | None] = None
    poll_seconds: ClassVar[float] = 0.2

    def connection(self) -> AbstractContextManager[None]:
        """This stays open for the whole sweep."""
        return nullcontext()

    def width(self) -> int:
        """Return how many jobs to have ready at a time."""
        return 1

    def share(self, count: int) -> tuple[int, int | None]:
        """Return how many of `count` jobs are started at once, and the threads of each."""
        return 1, None

    def start(self, requests: Sequence[JobRequest]) -> list[Started]:
        return list(map(self._start, requests))

    def _start(self, request: JobRequest) -> Started:
        with holding(False):
            error = jobs.attempt(request, show_progress=True)
        gc.collect()  # this job's models should go before the next one's load
        return Started(lambda: True, lambda: None, lambda: error)


class Processes(Launcher):
    """`joblib` runs the jobs side by side on this machine."""

    # joblib's -1 means every core, which here is the default, memory permitting.
    n_jobs: Annotated[PositiveInt | None, BeforeValidator(lambda given: None if given == "-1" else given)] = None

    def width(self) -> int:
        return local_shares(sys.maxsize, self.n_jobs)[0]

    def share(self, count: int) -> tuple[int, int | None]:
        return local_shares(count, self.n_jobs)

    def _start(self, request: JobRequest, minutes: float = math.inf, gpus: int | None = None) -> Started:
        environment = dict(os.environ)
        if gpus is not None:
            environment[GPUS] = ",".join(environment.get(GPUS, ",".join(map(str, range(gpus)))).split(",")[:gpus])
        command = [sys.executable, "-P", "-c", f"import {jobs.__name__} as jobs; jobs.work_for_parent()"]
        with open(request.log_file, "ab", opener=private) as log:
            # In a group of its own, a job gets one request to stop, and not the terminal's Ctrl-C as well.
            process: Any = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0
            )
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        deadline = time.monotonic() + 60 * minutes

        def done() -> bool:
            if process.poll() is not None or time.monotonic() > deadline:
                process.stdin.close()
            return process.returncode is not None

        def error() -> str | None:
            code = process.returncode
            return request.error(f"killed by signal {-code}" if code < 0 else f"exit code {code}")

        return Started(done, process.stdin.close, error)


class LimitedProcesses(Processes):
    """`submitit_local` does the same, within the limits that a job would have on Slurm."""

    timeout_min: PositiveInt = 60
    cpus_per_task: PositiveInt | None = None
    gpus_per_node: NonNegativeInt | None = None

    def share(self, count: int) -> tuple[int, int | None]:
        return local_shares(count, self.n_jobs, self.cpus_per_task)

    def start(self, requests: Sequence[JobRequest]) -> list[Started]:
        return [self._start(request, self.timeout_min, self.gpus_per_node) for request in requests]


class OnSlurm(LimitedProcesses):
    """`submitit_slurm` submits the jobs as one array."""

    package = "submitit"
    poll_seconds = 5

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
    setup: Annotated[list[Line] | None, BeforeValidator(lambda x: parse(x) if x[:1] + x[-1:] == "[]" else [x])] = None
    additional_parameters: dict[Line, Line] = Field({})

    def width(self) -> int:
        return self.n_jobs or CLUSTER_WIDTH

    def share(self, count: int) -> tuple[int, int | None]:
        return count, self.cpus_per_task

    def start(self, requests: Sequence[JobRequest]) -> list[Started]:
        import submitit

        given = self.model_dump(exclude={"n_jobs"}, exclude_none=True)
        given["array_parallelism"] = self.n_jobs or self.array_parallelism
        # submitit writes True as a flag without a value.
        given["additional_parameters"] = {
            key: x.lower() == "true" or x for key, x in self.additional_parameters.items()
        }
        generic = ("timeout_min", "cpus_per_task", "gpus_per_node", "mem_gb", "name")
        # The folder is new each time, so that no job can pick up an old pickle.
        folder = requests[0].log_file.parent / f"submitit-{secrets.token_hex(4)}"
        try:
            executor = submitit.AutoExecutor(folder, cluster="slurm")
            executor.update_parameters(**{key if key in generic else f"slurm_{key}": x for key, x in given.items()})
            submitted = executor.map_array(jobs.work_on_slurm, requests)
        except (RuntimeError, OSError) as error:
            raise RunError(f"Could not submit the jobs: {error}") from error

        def started(job: Any, request: JobRequest) -> Started:
            crash = f"Slurm's job {job.job_id}, whose output is in {folder}"
            return Started(job.done, lambda: job.cancel(check=False), lambda: request.error(crash), job.job_id)

        return list(map(started, submitted, requests))


class OnRay(Processes):
    """`ray` runs each job as a task, on a cluster or on a private Ray."""

    package = "ray"

    address: str | None = Field(None, alias="ray.init.address")
    num_cpus: PositiveInt | None = Field(None, alias="ray.remote.num_cpus")
    num_gpus: NonNegativeFloat | None = Field(None, alias="ray.remote.num_gpus")

    def connection(self) -> AbstractContextManager[None]:
        return connected(self.address, "hydra.launcher.ray.init.address")

    def width(self) -> int:
        return self.n_jobs or CLUSTER_WIDTH if self.address else super().width()

    def share(self, count: int) -> tuple[int, int | None]:
        gpus = self._gpus()
        nodes = [node for node in live_nodes() if node.gpus >= gpus]
        # Each node could give a job this many CPUs without leaving GPUs idle.
        offers = [node.cpus // max(1, int(node.gpus / gpus) if gpus else 1) for node in nodes]
        limit, cpus = local_shares(count, self.n_jobs, self.num_cpus)
        if self.address:
            limit = self.n_jobs or count
            cpus = min([USUAL_CPUS, *filter(None, offers)])
        cpus = self.num_cpus or max(1, min(cpus, max(offers, default=1)))
        if not any(node.cpus >= cpus for node in nodes):
            raise UserError(
                f"No Ray node has {cpus} CPUs and {gpus:g} GPUs for a job. "
                "Lower hydra.launcher.ray.remote.num_cpus or hydra.launcher.ray.remote.num_gpus."
            )
        return limit, cpus

    def start(self, requests: Sequence[JobRequest]) -> list[Started]:
        import ray

        task = ray.remote(num_cpus=requests[0].threads, num_gpus=self._gpus(), max_calls=1, max_retries=0)(jobs.work)

        def started(request: JobRequest) -> Started:
            reference = task.remote(request)
            future = reference.future()

            def error() -> str | None:
                cause = getattr(future.exception(), "cause", future.exception())
                return request.error(f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0])

            return Started(future.done, lambda: ray.cancel(reference), error)

        return list(map(started, requests))

    def _gpus(self) -> float:
        return int(any(node.gpus and node.cpus for node in live_nodes())) if self.num_gpus is None else self.num_gpus


LAUNCHERS: dict[str, type[Launcher]] = {
    "basic": Launcher,
    "joblib": Processes,
    "ray": OnRay,
    "submitit_local": LimitedProcesses,
    "submitit_slurm": OnSlurm,
}


def local_shares(count: int, n_jobs: int | None, threads: int | None = None) -> tuple[int, int]:
    """Return how many of `count` jobs run at once on this machine, and the threads of each."""
    cores = usable_cores()
    memory = psutil.virtual_memory().total
    # A container may have less. Where it has no limit, its files say `max`.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    at_once = min(count, n_jobs or max(1, min(cores // (threads or 1), memory // JOB_BYTES)))
    return at_once, threads or max(1, cores // at_once)
