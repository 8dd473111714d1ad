"""Jobs on this machine. joblib's threads each tend a process, since its process pool fails whole if one dies."""

import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Generator, Sequence
from contextlib import suppress

from joblib import Parallel, delayed

from promptopt.sweeps import engines, jobs
from promptopt.sweeps.jobs import JobRequest
from promptopt.sweeps.launchers.limits import STOP_SECONDS, local_shares


def launch(options: engines.Parallel, requests: Sequence[JobRequest]) -> Generator[tuple[JobRequest, str | None]]:
    count, threads = local_shares(len(requests), options.n_jobs)
    processes = _Processes(threads)
    pool = Parallel(count, backend="threading", batch_size=1, return_as="generator_unordered")
    errors = None
    try:
        errors = pool(delayed(processes.run)(request) for request in requests)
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
        self._command = [sys.executable, "-P", "-m", jobs.__name__, str(threads)]
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def run(self, request: JobRequest) -> tuple[JobRequest, str | None]:
        with self._lock, request.log_file.open("ab") as log:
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
            self._stopped, running = True, list(self._running)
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
