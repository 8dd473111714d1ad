"""A task LM whose work is spread over Ray actors."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from promptopt.errors import RunError, UserError
from promptopt.extras import require
from promptopt.models.interface import Decoding, Input, Kind, Precision, Request
from promptopt.models.workers.actors import Build, Pool, WorkerDied, choose_shape
from promptopt.models.workers.cluster import connected, live_nodes
from promptopt.settings import WorkerSettings

log = logging.getLogger(__name__)

# A batch is tried once for each worker, since a lost node may take several with it, and then this many times more.
SPARE_TRIES = 2
# The control tokens and the answer cost about as much as this many characters.
FIXED_COST = 12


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
        with closing(Pool(build, shape)) as pool:
            pool.start()
            yield RayLM(pool, kind)


class RayLM:
    """A task LM that divides each batch between the workers of a pool."""

    def __init__(self, pool: Pool, kind: Kind) -> None:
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
