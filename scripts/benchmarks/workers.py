"""Time search steps on one one-thread Ray worker and on two, and find how many workers a driver can feed.

    python scripts/benchmarks/workers.py DATA_ROOT [KEY=VALUE ...] [--steps 10]

DATA_ROOT holds sst-2/16-100. It needs the `ray` extra, two cores and a quiet machine.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from promptopt.config.compose import compose
from promptopt.config.overrides import from_arguments
from promptopt.learners import learner_class
from promptopt.models.local import Runner
from promptopt.models.workers import ActorPool, on_workers
from promptopt.search.loop import Search
from promptopt.workflows.splits import read_splits
from promptopt.workflows.starting import new_task

SETTINGS = [
    "task=sst2",
    "task_lm=distilroberta",
    "search.prompts=16",
    "search.examples=8",
    "device=cpu",
    "cache.enabled=false",
]
SETTINGS += ["workers=ray", "workers.count=2", "workers.threads=1"]
WARM_UP = 2


class Clocked(Runner):
    """A model inside an actor, whose scores come with the seconds that they took."""

    def score(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        return super().score(*arguments), time.perf_counter() - started


class FirstWorkers(ActorPool):
    """Part of a pool. Both cases use the same two actors, so that they fit on two cores and can take turns."""

    def __init__(self, pool: ActorPool, count: int) -> None:
        vars(self).update(vars(pool))
        self.count = count
        self.busy: list[float] = []
        self.seconds = 0.0

    def ready(self) -> list[Any]:
        return super().ready()[: self.count]

    def score(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        scores = self._spread("score", *arguments)
        self.seconds += time.perf_counter() - started
        return scores

    def _receive(self, *arguments: Any) -> Any:
        value = super()._receive(*arguments)
        if isinstance(value, tuple):
            value, seconds = value
            self.busy.append(seconds)
        return value


@dataclass(frozen=True)
class Step:
    whole: float
    # Of the busiest worker.
    scoring: float
    dispatch: float
    sampling_and_update: float


def timed_steps(search: Search, pool: FirstWorkers) -> Iterator[Step]:
    steps = search.steps()
    while True:
        pool.seconds = 0.0
        pool.busy = []
        started = time.perf_counter()
        next(steps)
        whole, scoring = time.perf_counter() - started, max(pool.busy, default=0.0)
        yield Step(whole, scoring, pool.seconds - scoring, whole - pool.seconds)


def measure(overrides: list[str], steps: int) -> dict[int, list[Step]]:
    settings = compose(from_arguments(overrides))
    splits = read_splits(settings).splits
    one = new_task(settings, splits)
    two = new_task(settings, splits)
    learner = learner_class(settings.learner.name)
    with on_workers(partial(Clocked, two.lm), two.lm.kind, settings.workers, torch.device("cpu")) as pool:
        one.lm._loaded = FirstWorkers(pool, 1)
        two.lm._loaded = FirstWorkers(pool, 2)
        search = Search(two, learner)
        # The same search from the same point, so that both cases score the same pairs.
        twin = Search(one, learner, search.checkpoint())
        runs = {1: timed_steps(twin, one.lm.loaded), 2: timed_steps(search, two.lm.loaded)}
        times: dict[int, list[Step]] = {1: [], 2: []}
        for step in range(WARM_UP + steps):
            for count in (1, 2) if step % 2 else (2, 1):
                times[count].append(next(runs[count]))
    return {count: each[WARM_UP:] for count, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="DATA_ROOT")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    # Or the driver's idle threads would spin on the workers' cores.
    torch.set_num_threads(1)
    times = measure([*SETTINGS, f"data.root={arguments.root}", *arguments.overrides], arguments.steps)

    print("| Workers | Step (s) | Busiest worker (s) | Dispatch (s) | Sampling and update (s) | Driver's share |")
    print("|---" * 6 + "|")
    for count, steps in times.items():
        medians = [statistics.median(column) for column in zip(*(vars(s).values() for s in steps), strict=True)]
        share = statistics.median(1 - step.scoring / step.whole for step in steps)
        print(f"| {count} | {' | '.join(f'{each:.3f}' for each in medians)} | {share:.1%} |")
    speedup = statistics.median(one.whole / two.whole for one, two in zip(times[1], times[2], strict=True))
    work = statistics.median(step.scoring for step in times[1])
    driver = statistics.median(step.whole - step.scoring for step in times[2])
    print(f"\nTwo workers take a step {speedup:.2f} times as fast as one (the median of {arguments.steps} pairs).")
    print(f"A driver can feed about {work / driver:.0f} such workers: with that many, they are idle half of the time.")


if __name__ == "__main__":
    main()
