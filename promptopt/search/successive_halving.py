"""Successive halving: many prompts are scored on a few rows, and the better ones go on to more rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from promptopt.data.examples import Example
from promptopt.prompts.prompt import PromptSource
from promptopt.search.evaluator import Evaluator, Objective, grid


@dataclass(frozen=True)
class Standing:
    """A prompt's reward, and the number of rows that it was measured on."""

    prompt: PromptSource
    reward: float
    examples: int


def successive_halving(
    entrants: Sequence[PromptSource],
    train: Sequence[Example],
    dev: Sequence[Example],
    evaluator: Evaluator,
    objective: Objective,
    queries: int,
    first: int,
    finalists: int = 12,
) -> Iterator[list[Standing]]:
    """Yield the standings, best first, after each round. `entrants` comes best guess first.

    Rounds take the start of `train` and then of `dev`, beginning with `first` rows and doubling. The last has so
    few rows that `queries` would pay for `finalists` prompts on all of them.
    """
    total = min(len(train) + len(dev), max(queries // finalists, min(first, queries)))
    from_dev = min(len(dev), max(total // 2, total - len(train)))
    rows = [*train[: total - from_dev], *dev[:from_dev]]
    sizes = [total]
    while sizes[0] // 2 >= first:
        sizes.insert(0, sizes[0] // 2)

    budget = evaluator.budget
    end = budget.queries + queries
    standings: list[Standing] = []
    for index, size in enumerate(sizes if total else []):
        # With half the prompts on twice the rows, each later round costs half of what the first does.
        share = 2 / (len(sizes) + 1) if index == 0 else 1 / (len(sizes) - index)
        left, affordable = min(end - budget.queries, budget.left()) * share, []
        for prompt in entrants:
            left -= evaluator.cost(objective.question, grid([prompt], rows[:size]))
            if left < 0:
                break
            affordable.append(prompt)
        if not affordable:
            return
        rewards = evaluator.rewards(objective, affordable, rows[:size])
        ranked = sorted(zip(affordable, rewards.tolist(), strict=True), key=lambda pair: -pair[1])
        entrants = [prompt for prompt, _ in ranked]
        standings = [Standing(prompt, reward, size) for prompt, reward in ranked] + standings[len(ranked) :]
        yield standings
