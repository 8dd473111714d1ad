"""Successive halving: many prompts meet a few examples, and the better ones go on to meet more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from promptopt.data.examples import Example
from promptopt.search.evaluator import Scorer

# The last round should have room for at least this many prompts' worth of the race's queries.
FINALISTS = 12


@dataclass(frozen=True)
class Standing:
    prompt: str
    reward: float
    examples: int


def race(
    entrants: Sequence[str],
    train: Sequence[Example],
    dev: Sequence[Example],
    scorer: Scorer[Any],
    queries: int,
    first: int,
) -> Iterator[list[Standing]]:
    """Yield the standings, best first, after each round. `entrants` comes best guess first.

    Rounds take the start of `train` and then of `dev`, beginning with `first` examples and doubling.
    """
    total = min(len(train) + len(dev), max(queries // FINALISTS, min(first, queries)))
    from_dev = min(len(dev), max(total // 2, total - len(train)))
    course = [*train[: total - from_dev], *dev[:from_dev]]
    sizes = [total]
    while sizes[0] // 2 >= first:
        sizes.insert(0, sizes[0] // 2)

    end = scorer.budget.queries + queries
    standings: list[Standing] = []
    for index, size in enumerate(sizes if total else []):
        left = min(end - scorer.budget.queries, scorer.budget.left())
        # With half the prompts on twice the examples, each later round costs half of what the first does.
        share = 2 / (len(sizes) + 1) if index == 0 else 1 / (len(sizes) - index)
        runners = _affordable(entrants, course[:size], scorer, left * share)
        if not runners:
            return
        rewards = scorer.rewards(runners, course[:size])
        ranked = sorted(zip(runners, rewards.tolist(), strict=True), key=lambda pair: -pair[1])
        entrants = [prompt for prompt, _ in ranked]
        standings = [Standing(prompt, reward, size) for prompt, reward in ranked] + standings[len(runners) :]
        yield standings


def _affordable(prompts: Sequence[str], examples: Sequence[Example], scorer: Scorer[Any], queries: float) -> list[str]:
    for count, prompt in enumerate(prompts):
        queries -= scorer.cost([prompt], examples)
        if queries < 0:
            return list(prompts[:count])
    return list(prompts)
