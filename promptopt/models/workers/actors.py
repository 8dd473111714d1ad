"""Ray actors that each hold a task LM: how many fit on a cluster, and replacing those that die."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import torch

from promptopt.errors import RunError, UserError
from promptopt.models.interface import TaskLM
from promptopt.models.workers.cluster import Node, live_nodes
from promptopt.settings import WorkerSettings

log = logging.getLogger(__name__)

Build = Callable[[torch.device], TaskLM]
# Small batches gain little from more threads than this, and every further worker is a copy of the model.
USUAL_THREADS = 4
# How long the first worker that is ready waits for the others. Later ones join as they come.
GATHER_SECONDS = 60
REMINDER_SECONDS = 30
MAX_FAILED_LOADS = 3


@dataclass(frozen=True)
class Shape:
    """How many workers there are, and what each one gets."""

    count: int
    threads: int
    gpu: bool


def room(nodes: Sequence[Node], threads: int, gpu: bool) -> int:
    return sum(min(node.cpus // threads, node.gpus) if gpu else node.cpus // threads for node in nodes)


def choose_shape(nodes: Sequence[Node], settings: WorkerSettings) -> Shape:
    """One worker for each GPU, or without GPUs, for each share of the CPUs."""
    gpu, threads = any(node.gpus and node.cpus for node in nodes), settings.threads
    largest = max(node.cpus for node in nodes)
    if threads is None and (gpu or settings.count):
        wanted = settings.count or room(nodes, 1, gpu)
        most = min(largest, USUAL_THREADS) if gpu else largest
        threads = max((each for each in range(1, most + 1) if room(nodes, each, gpu) >= wanted), default=1)
    elif threads is None:
        smallest = min((node.cpus for node in nodes if node.cpus), default=1)
        threads = max(1, min(USUAL_THREADS, smallest // 2))
    fitting = room(nodes, threads, gpu)
    if fitting < (settings.count or 1):
        raise UserError(
            f"Ray has {sum(node.cpus for node in nodes)} CPUs and {sum(node.gpus for node in nodes)} GPUs, which hold "
            f"{fitting} workers with workers.threads={threads}. Lower workers.count or workers.threads, or add nodes."
        )
    return Shape(settings.count or fitting, threads, gpu)


@dataclass(frozen=True)
class Reply:
    """What a worker sends back. It carries any error as a value, since Ray would bury its message in a traceback."""

    value: Any
    error: UserError | RunError | None
    warnings: list[str]


class Host:
    """The object inside a Ray actor, which holds one copy of the task LM."""

    def __init__(self) -> None:
        self._warnings = BufferingHandler(1000)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger("promptopt").addHandler(self._warnings)

    def load(self, build: Build, shape: Shape) -> Reply:
        def load() -> None:
            # Ray shows each actor its own GPU alone.
            self._lm = build(torch.device("cuda" if shape.gpu else "cpu"))

        torch.set_num_threads(shape.threads)
        return self._reply(load)

    def call(self, method: str, *arguments: Any) -> Reply:
        return self._reply(lambda: getattr(self._lm, method)(*arguments))

    def _reply(self, action: Callable[[], Any]) -> Reply:
        value, error = None, None
        try:
            value = action()
        except (UserError, RunError) as explained:
            error = explained
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return Reply(value, error, warnings)


class WorkerDied(Exception):
    """A worker's process or node was lost before it replied."""


class Pool:
    """The workers of a run, each known by a number.

    The pool replaces dead workers itself, since Ray's restarts would stall the run until a lost node came back.
    All waiting is on futures: `ray.get` would turn SIGTERM's `Interrupted` into a plain Ctrl-C.
    """

    def __init__(self, build: Build, shape: Shape) -> None:
        self.build = build
        self.shape = shape
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        self._loading: dict[int, Future[Reply]] = {}
        self._failed_loads = 0
        self._warned: set[str] = set()

    def start(self) -> None:
        for _ in range(self.shape.count):
            self._add()
        self.gather()

    def gather(self) -> None:
        """Wait for one worker to be ready, and a while longer for all."""
        self.ready()
        deadline = time.monotonic() + GATHER_SECONDS
        while self._loading and time.monotonic() < deadline:
            wait(self._loading.values(), deadline - time.monotonic(), FIRST_COMPLETED)
            self.ready()
        if self._loading:
            log.warning("%d of %d workers are not ready. They will join later.", len(self._loading), self.shape.count)

    def ready(self) -> list[int]:
        """The workers that have their model. If there are none, this waits for one."""
        while True:
            for worker in [worker for worker, loaded in self._loading.items() if loaded.done()]:
                self._admit(worker)
            if workers := [worker for worker in self._actors if worker not in self._loading]:
                return workers
            if not room(live_nodes(), self.shape.threads, self.shape.gpu):
                raise RunError("Every worker has died, and the Ray cluster has no node left that could hold one.")
            if not wait(self._loading.values(), REMINDER_SECONDS, FIRST_COMPLETED).done:
                log.info("Waiting for a worker: it is loading the model, or the cluster is busy.")

    def send(self, worker: int, method: str, *arguments: Any) -> Future[Reply]:
        return self._actors[worker].call.remote(method, *arguments).future()

    def receive(self, worker: int, sent: Future[Reply]) -> Any:
        """If the worker died, another is started, and `WorkerDied` is raised."""
        from ray import exceptions, kill

        try:
            reply = sent.result()
        except exceptions.RayTaskError as error:
            raise RunError(f"A worker failed: {error}") from error
        except exceptions.RayError as error:
            kill(self._actors.pop(worker))
            log.warning("A worker died (%s). Starting another.", type(error).__name__)
            self._add()
            raise WorkerDied from error
        for warning in reply.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        if reply.error:
            raise reply.error
        return reply.value

    def close(self) -> None:
        import ray

        while self._actors:
            ray.kill(self._actors.popitem()[1])

    def _add(self) -> None:
        import ray

        worker = next(self._numbers)
        needs = {"num_cpus": self.shape.threads, "num_gpus": int(self.shape.gpu)}
        self._actors[worker] = actor = ray.remote(Host).options(**needs).remote()
        self._loading[worker] = actor.load.remote(self.build, self.shape).future()

    def _admit(self, worker: int) -> None:
        try:
            self.receive(worker, self._loading.pop(worker))
            self._failed_loads = 0
        except WorkerDied as died:
            self._failed_loads += 1
            if self._failed_loads >= MAX_FAILED_LOADS * self.shape.count:
                raise RunError(
                    "Workers keep dying as they load the model. Check that every node has promptopt, "
                    f"and memory enough for workers.count={self.shape.count}. Ray says: {died.__cause__}"
                ) from died
