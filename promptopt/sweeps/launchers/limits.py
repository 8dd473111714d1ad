"""How many jobs this machine runs at once, and with how many threads each."""

from contextlib import suppress
from pathlib import Path

import psutil

from promptopt.models.workers.cluster import usable_cores

# A default-sized task LM, the policy and torch, with room to spare.
JOB_BYTES = 4 * 2**30
# How long stopped jobs have to save their checkpoints.
STOP_SECONDS = 60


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
