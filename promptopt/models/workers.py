"""A local model's work, spread over Ray actors."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import torch

from promptopt.deadline import check_time
from promptopt.errors import RunError, UserError, require
from promptopt.models.cluster import Node, connected, live_nodes
from promptopt.models.model import Input, Kind, Request
from promptopt.settings import WorkerSettings

log = logging.getLogger(__name__)

Build = Callable[[torch.device], Any]
# These methods give an answer for each item of their first argument, so that can be divided.
DIVISIBLE = ("score", "estimate", "fill", "states", "wide_states", "generate", "answer")
# Small batches gain little from more threads than this, and every further worker is a copy of the model.
USUAL_THREADS = 4
# How long the first worker that is ready waits for the others. Later ones join as they come.
GATHER_SECONDS = 60
REMINDER_SECONDS = 30
MAX_FAILED_LOADS = 3
# A batch is tried once for each worker, since a lost node may take several with it, and then this many times more.
SPARE_TRIES = 2
# The control tokens and the answer cost about as much as this many characters.
FIXED_COST = 12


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
    gpu = any(node.gpus and node.cpus for node in nodes)
    threads = settings.threads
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


def check_workers(settings: WorkerSettings) -> None:
    if settings.name == "ray":
        require("ray", "workers=ray")
    elif given := [key for key in ("count", "threads", "address") if getattr(settings, key) is not None]:
        raise UserError(f"workers.{given[0]} has no effect without workers=ray. Add that, or unset it.")


@contextmanager
def on_workers(build: Build, kind: Kind, settings: WorkerSettings, device: torch.device) -> Iterator["ActorPool"]:
    """`build` is pickled, and loads the model in each actor.

    `device` is the driver's. A private Ray offers GPUs only if that is one; a cluster's GPUs are always used.
    """
    with connected(settings.address, "workers.address", gpus=device.type == "cuda"):
        shape = choose_shape(live_nodes(), settings)
        each = f"{'a GPU and ' if shape.gpu else ''}{shape.threads} thread{'s' * (shape.threads > 1)}"
        log.info("Ray workers: %d, each with %s", shape.count, each)
        with closing(ActorPool(build, kind, shape)) as pool:
            for _ in range(shape.count):
                pool.add()
            pool.gather()
            yield pool


class Host:
    """The object inside a Ray actor, which holds one copy of the model."""

    def __init__(self) -> None:
        self._warnings = BufferingHandler(1000)
        self._warnings.setLevel(logging.WARNING)
        logging.getLogger("promptopt").addHandler(self._warnings)

    def load(self, build: Build, shape: Shape) -> None:
        torch.set_num_threads(shape.threads)
        # Ray shows each actor its own GPU alone.
        self._runner = build(torch.device("cuda" if shape.gpu else "cpu"))

    def call(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """Return the answer and any warnings. An error comes as the answer, since Ray would bury it in a traceback."""
        try:
            answer = getattr(self if method == "load" else self._runner, method)(*arguments)
        except (UserError, RunError) as error:
            answer = error
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return answer, warnings


class WorkerDied(Exception):
    """A worker's process or node was lost before it replied."""


class ActorPool:
    """The workers of a run. It has the methods of the model that each one holds.

    Ray's own pool does not replace dead workers, and its restarts would stall the run until a lost node came back.
    All waiting is on futures: `ray.get` would turn SIGTERM's `Interrupted` into a plain Ctrl-C.
    """

    def __init__(self, build: Build, kind: Kind, shape: Shape) -> None:
        self.build = build
        self.kind = kind
        self.shape = shape
        self._actors: list[Any] = []
        self._loading: dict[Any, Future] = {}
        self._failed_loads = 0
        self._warned: set[str] = set()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._spread if method in DIVISIBLE else self._ask_one, method)

    def add(self) -> None:
        import ray

        worker = ray.remote(Host).options(num_cpus=self.shape.threads, num_gpus=int(self.shape.gpu)).remote()
        self._actors.append(worker)
        self._loading[worker] = _send(worker, "load", self.build, self.shape)

    def gather(self) -> None:
        """Wait for one worker to be ready, and a while longer for all."""
        self.ready()
        deadline = time.monotonic() + GATHER_SECONDS
        while self._loading and time.monotonic() < deadline:
            wait(self._loading.values(), deadline - time.monotonic(), FIRST_COMPLETED)
            self.ready()
        if self._loading:
            log.warning("%d of %d workers are not ready. They will join later.", len(self._loading), self.shape.count)

    def ready(self) -> list[Any]:
        """Return the workers that have their model. If there are none, this waits for one."""
        while True:
            for worker in [worker for worker, loaded in self._loading.items() if loaded.done()]:
                self._admit(worker)
            if workers := [worker for worker in self._actors if worker not in self._loading]:
                return workers
            if not room(live_nodes(), self.shape.threads, self.shape.gpu):
                raise RunError("Every worker has died, and the Ray cluster has no node left that could hold one.")
            if not wait(self._loading.values(), REMINDER_SECONDS, FIRST_COMPLETED).done:
                log.info("Waiting for a worker: it is loading the model, or the cluster is busy.")

    def close(self) -> None:
        import ray

        while self._actors:
            ray.kill(self._actors.pop())

    def _ask_one(self, method: str, *arguments: Any) -> Any:
        for _ in self._tries():
            worker = self.ready()[0]
            with suppress(WorkerDied):
                return self._receive(worker, _send(worker, method, *arguments))

    def _spread(self, method: str, items: Sequence[Input] | Sequence[Request], *arguments: Any) -> list[Any]:
        """Return an answer for each item. A dead worker's part is divided between the others."""
        answers: dict[int, Any] = {}
        tries = self._tries()
        while left := [index for index in range(len(items)) if index not in answers]:
            check_time()
            next(tries)
            by_text = method == "estimate" and self.kind == "masked"
            divided = divide([items[index] for index in left], self.ready(), by_text)
            parts = {worker: [left[place] for place in part] for worker, part in divided.items()}
            sent = {worker: _send(worker, method, [items[i] for i in parts[worker]], *arguments) for worker in parts}
            for worker, part in parts.items():
                with suppress(WorkerDied):
                    answers.update(zip(part, self._receive(worker, sent[worker]), strict=True))
        return [answers[index] for index in range(len(items))]

    def _tries(self) -> Iterator[int]:
        yield from range(self.shape.count + SPARE_TRIES)
        raise RunError(
            "Workers keep dying on the same inputs, most likely for lack of memory. "
            "Lower workers.count, task_lm.batch_tokens or task_lm.prefix_cache_mb."
        )

    def _receive(self, worker: Any, sent: Future) -> Any:
        """If the worker died, another is started, and `WorkerDied` is raised."""
        from ray import exceptions, kill

        try:
            answer, warnings = sent.result()
        except exceptions.RayTaskError as error:
            raise RunError(f"A worker failed: {error}") from error
        except exceptions.RayError as error:
            self._actors.remove(worker)
            kill(worker)
            log.warning("A worker died (%s). Starting another.", type(error).__name__)
            self.add()
            raise WorkerDied from error
        for warning in sorted(set(warnings) - self._warned):
            log.warning("%s", warning)
        self._warned.update(warnings)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _admit(self, worker: Any) -> None:
        try:
            self._receive(worker, self._loading.pop(worker))
            self._failed_loads = 0
        except WorkerDied as died:
            self._failed_loads += 1
            if self._failed_loads >= MAX_FAILED_LOADS * self.shape.count:
                raise RunError(
                    "Workers keep dying as they load the model. Check that every node has promptopt, "
                    f"and memory enough for workers.count={self.shape.count}. Ray says: {died.__cause__}"
                ) from died


def _send(worker: Any, method: str, *arguments: Any) -> Future:
    return worker.call.remote(method, *arguments).future()


def divide(items: Sequence[Input | Request], workers: Sequence[Any], by_text: bool) -> dict[Any, list[int]]:
    """Each worker gets the indices of an equal part of the sorted inputs, so inputs that start alike stay together.

    With `by_text`, one worker gets all the prompts of a text, since their estimates depend on each other.
    """
    groups: dict[Input, list[int]] = defaultdict(list)
    costs = []
    for index, item in enumerate(items):
        segments = item.input if isinstance(item, Request) else item
        groups[tuple(each for each in segments if not (by_text and each.role == "prompt"))].append(index)
        # An output is taken to be about as long as its input.
        passes = 1 + item.samples if isinstance(item, Request) else 1
        costs.append(passes * (FIXED_COST + sum(len(each.text) for each in segments)))
    parts: dict[Any, list[int]] = defaultdict(list)
    even = sum(costs) / len(workers)
    done = 0
    for _, group in sorted(groups.items()):
        cost = sum(costs[index] for index in group)
        parts[workers[int((done + cost / 2) / even)]] += group
        done += cost
    return parts
