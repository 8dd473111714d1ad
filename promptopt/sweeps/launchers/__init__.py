"""Where a sweep's jobs run. Under an engine, each has a process of its own, so that a crash costs that job alone."""

import gc
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from promptopt.sweeps.engines import OnRay, OnSlurm, Parallel, Submitted
from promptopt.sweeps.jobs import JobRequest, Queued, attempt
from promptopt.sweeps.launchers.limits import local_jobs

# Yields each job with its error as it ends, and Slurm's ids before that. Closing the generator stops the
# remaining jobs at a checkpoint.
Launch = Callable[[Sequence[JobRequest]], Generator[tuple[JobRequest, str | None] | Queued]]
# Optuna learns only between batches, so a cluster is not given every trial at once.
CLUSTER_WIDTH = 4


@contextmanager
def open_launcher(options: Parallel | None) -> Iterator[Launch]:
    if options is None:
        yield _in_this_process
    elif isinstance(options, OnRay):
        from promptopt.sweeps.launchers import on_ray

        with on_ray.connection(options):
            yield partial(on_ray.launch, options)
    elif isinstance(options, Submitted):
        from promptopt.sweeps.launchers import on_submitit

        yield partial(on_submitit.launch, options)
    else:
        from promptopt.sweeps.launchers import on_joblib

        yield partial(on_joblib.launch, options)


def width(options: Parallel | None) -> int:
    """How many jobs to have ready at a time."""
    if options is None:
        return 1
    remote = isinstance(options, OnSlurm) or (isinstance(options, OnRay) and options.address)
    return options.n_jobs or (CLUSTER_WIDTH if remote else local_jobs())


def _in_this_process(requests: Sequence[JobRequest]) -> Generator[tuple[JobRequest, str | None]]:
    for request in requests:
        request.announce()
        yield request, attempt(request)
        gc.collect()  # the last job's models should go before the next one's load
