"""A local task LM whose work is spread over Ray actors."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
import torch

from promptopt.errors import RunError, UserError
from promptopt.extras import require
from promptopt.models.cluster import Node, connected, live_nodes
from promptopt.models.interface import Decoding, Input, Kind, Precision, Request, TaskLM
from promptopt.settings import WorkerSettings

log = logging.getLogger(__name__)


Build = Callable[[torch.device], TaskLM]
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


@dataclass(frozen=True)
class WorkerReply:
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

    def load(self, build: Build, shape: Shape) -> WorkerReply:
        def load() -> None:
            # Ray shows each actor its own GPU alone.
            self._lm = build(torch.device("cuda" if shape.gpu else "cpu"))

        torch.set_num_threads(shape.threads)
        return self._reply(load)

    def call(self, method: str, *arguments: Any) -> WorkerReply:
        return self._reply(lambda: getattr(self._lm, method)(*arguments))

    def _reply(self, action: Callable[[], Any]) -> WorkerReply:
        value = error = None
        try:
            value = action()
        except (UserError, RunError) as explained:
            error = explained
        warnings = [record.getMessage() for record in self._warnings.buffer]
        self._warnings.flush()
        return WorkerReply(value, error, warnings)


class WorkerDied(Exception):
    """A worker's process or node was lost before it replied."""


class ActorPool:
    """The workers of a run, each known by a number.

    Ray's own pool does not replace dead workers, and its restarts would stall the run until a lost node came back.
    All waiting is on futures: `ray.get` would turn SIGTERM's `Interrupted` into a plain Ctrl-C.
    """

    def __init__(self, build: Build, shape: Shape) -> None:
        self.build = build
        self.shape = shape
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        self._loading: dict[int, Future[WorkerReply]] = {}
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

    def send(self, worker: int, method: str, *arguments: Any) -> Future[WorkerReply]:
        return self._actors[worker].call.remote(method, *arguments).future()

    def receive(self, worker: int, sent: Future[WorkerReply]) -> Any:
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


def check_workers(settings: WorkerSettings) -> None:
    if settings.name == "ray":
        require("ray", "workers=ray")
    elif given := [key for key in ("count", "threads", "address") if getattr(settings, key) is not None]:
        raise UserError(f"workers.{given[0]} has no effect without workers=ray. Add that, or unset it.")


@contextmanager
def ray_lm(build: Build, kind: Kind, settings: WorkerSettings, device: torch.device) -> Iterator["RayLM"]:
    """`build` is pickled, and loads the model in each actor.

    `device` is the driver's. A private Ray offers GPUs only if that is one; a cluster's GPUs are always used.
    """
    with connected(settings.address, "workers.address", gpus=device.type == "cuda"):
        shape = choose_shape(live_nodes(), settings)
        each = f"{'a GPU and ' if shape.gpu else ''}{shape.threads} thread{'s' * (shape.threads > 1)}"
        log.info("Ray workers: %d, each with %s", shape.count, each)
        with closing(ActorPool(build, shape)) as pool:
            pool.start()
            yield RayLM(pool, kind)


class RayLM:
    """A task LM that divides each batch between the workers of a pool."""

    def __init__(self, pool: ActorPool, kind: Kind) -> None:
        self.pool = pool
        self.kind = kind
        self._whole_words: list[str] = []

    def score(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        rows = self._spread("score", inputs, list(words), precision)
        return np.stack(rows) if rows else np.empty((0, len(words)), np.float32)

    def estimate(self, inputs: Sequence[Input], words: Sequence[str], precision: Precision) -> np.ndarray:
        rows = self._spread("estimate", inputs, list(words), precision)
        return np.stack(rows) if rows else np.empty((0, len(words)), np.float32)

    def fill(self, inputs: Sequence[Input], words: Sequence[str]) -> np.ndarray:
        rows = self._spread("fill", inputs, list(words))
        return np.stack(rows) if rows else np.empty((0, 0, len(words)), np.float32)

    def states(self, inputs: Sequence[Input], precision: Precision) -> np.ndarray:
        return np.stack(self._spread("states", inputs, precision))

    def wide_states(self, inputs: Sequence[Input]) -> np.ndarray:
        return np.stack(self._spread("wide_states", inputs))

    def fingerprint(self) -> list[float]:
        return self._ask_one("fingerprint")

    def output_rows(self, words: Sequence[str]) -> np.ndarray:
        return self._ask_one("output_rows", list(words))

    def has_states(self) -> bool:
        return self._ask_one("has_states")

    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[str]]:
        return self._spread("generate", requests, decoding)

    def whole_words(self) -> list[str]:
        self._whole_words = self._whole_words or self._ask_one("whole_words")
        return self._whole_words

    def allows_padding(self) -> bool:
        return self._ask_one("allows_padding")

    def _ask_one(self, method: str, *arguments: Any) -> Any:
        for _ in self._tries():
            worker = self.pool.ready()[0]
            with suppress(WorkerDied):
                return self.pool.receive(worker, self.pool.send(worker, method, *arguments))

    def _spread(self, method: str, items: Sequence[Input] | Sequence[Request], *arguments: Any) -> list[Any]:
        """One answer an item. A dead worker's share is divided between the others."""
        answers: dict[int, Any] = {}
        tries = self._tries()
        while left := [index for index in range(len(items)) if index not in answers]:
            next(tries)
            by_text = method == "estimate" and self.kind == "masked"
            divided = divide([items[index] for index in left], self.pool.ready(), by_text)
            shares = {worker: [left[place] for place in share] for worker, share in divided.items()}
            sent = {w: self.pool.send(w, method, [items[i] for i in share], *arguments) for w, share in shares.items()}
            for worker, share in shares.items():
                with suppress(WorkerDied):
                    answers.update(zip(share, self.pool.receive(worker, sent[worker]), strict=True))
        return [answers[index] for index in range(len(items))]

    def _tries(self) -> Iterator[int]:
        yield from range(self.pool.shape.count + SPARE_TRIES)
        raise RunError(
            "Workers keep dying on the same inputs, most likely for lack of memory. "
            "Lower workers.count, task_lm.batch_tokens or task_lm.prefix_cache_mb."
        )


def divide(items: Sequence[Input | Request], workers: Sequence[int], by_text: bool) -> dict[int, list[int]]:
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
    parts: dict[int, list[int]] = defaultdict(list)
    even = sum(costs) / len(workers)
    done = 0
    for _, group in sorted(groups.items()):
        cost = sum(costs[index] for index in group)
        parts[workers[int((done + cost / 2) / even)]] += group
        done += cost
    return parts
