"""Jobs as Ray tasks, on a cluster or on a private Ray."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from typing import Any

import ray

from promptopt.errors import UserError
from promptopt.models.workers.cluster import connected, live_nodes
from promptopt.sweeps import jobs
from promptopt.sweeps.engines import OnRay
from promptopt.sweeps.jobs import JobRequest
from promptopt.sweeps.launchers.limits import STOP_SECONDS, local_shares

USUAL_CPUS = 4


def connection(options: OnRay) -> AbstractContextManager[None]:
    return connected(options.address, "hydra.launcher.ray.init.address")


def launch(options: OnRay, requests: Sequence[JobRequest]) -> Generator[tuple[JobRequest, str | None]]:
    limit, cpus, gpus = _needs(options, len(requests))
    task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1, max_retries=0)(jobs.work)
    waiting = deque(requests)
    running: dict[Future[None], tuple[JobRequest, Any]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < limit:
                request = waiting.popleft()
                request.announce()
                reference = task.remote(request, cpus)
                running[reference.future()] = request, reference
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                request, _ = running.pop(ended)
                error = getattr(ended.exception(), "cause", ended.exception())
                yield request, jobs.error_of(request, f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
    finally:
        for _, reference in running.values():
            ray.cancel(reference)
        wait(running, STOP_SECONDS)


def _needs(options: OnRay, count: int) -> tuple[int, int, float]:
    """How many jobs are handed to Ray at once, and the CPUs and GPUs of each."""
    nodes = live_nodes()
    gpus = int(any(node.gpus and node.cpus for node in nodes)) if options.num_gpus is None else options.num_gpus
    # The CPUs that each node could give a job without leaving GPUs idle.
    offers = [node.cpus // max(1, int(node.gpus / gpus) if gpus else 1) for node in nodes if node.gpus >= gpus]
    if options.address:
        limit, cpus = options.n_jobs or count, min([USUAL_CPUS, *filter(None, offers)])
    else:
        limit, cpus = local_shares(count, options.n_jobs, options.num_cpus)
    cpus = options.num_cpus or max(1, min(cpus, max(offers, default=1)))
    if not any(node.cpus >= cpus and node.gpus >= gpus for node in nodes):
        raise UserError(
            f"No Ray node has {cpus} CPUs and {gpus:g} GPUs for a job. "
            "Lower hydra.launcher.ray.remote.num_cpus or hydra.launcher.ray.remote.num_gpus."
        )
    return limit, cpus, gpus
