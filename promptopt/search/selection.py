"""Selection picks the run's result from all that the search has tried."""

from collections.abc import Iterator, Sequence

from promptopt.data.examples import Example
from promptopt.interrupts import holding
from promptopt.prompts.prompt import PromptSource
from promptopt.search.budget import SPENT
from promptopt.search.candidates import Candidates, Standing
from promptopt.search.evaluator import Evaluator, Objective, grid

VALIDATION_ROWS = 512


class Selection:
    """It ranks the candidates by successive halving or, with `search.race=0`, as the paper does.

    The paper scores the policy's greedy prompt on dev every few steps, and keeps the best of those.
    """

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.task = task = candidates.task
        self.history = candidates.history
        self.settings = candidates.settings
        self._validation = task.dev[: min(VALIDATION_ROWS, task.budget.queries_for("validation"))]
        self.ranked: list[Standing] = []

    @property
    def reserved(self) -> int:
        """The steps must leave these queries over, beside the fraction for successive halving."""
        if not self.settings.race:
            return self.task.choice_cost + len(self._validation)
        one_round = min(self.settings.prompts, self.task.budget.nominal // 4)
        return self.task.choice_cost + (0 if self.task.budget.race else one_round)

    def validate_if_due(self) -> None:
        if not self.settings.race and self.history.step >= self.history.validated_step + self.settings.validate_every:
            self._validate()

    def rounds(self, stop_reason: str) -> Iterator[Standing]:
        """Settle the standings, and yield the leader after each round of successive halving."""
        task = self.task
        if not self.settings.race:
            self._validate()
            return
        queries = task.budget.left() - task.choice_cost
        # A search that stopped early gets a selection of a matching size.
        if stop_reason not in SPENT:
            queries = min(queries, task.budget.queries * self.settings.race / (1 - self.settings.race))
        first = max(2 * min(task.minibatches.size, 24), task.fewest_rows)
        rows = last_round_rows(task.train, task.dev, int(queries), first, task.last_round_prompts)
        entrants = self.candidates.entrants()
        for standings in successive_halving(entrants, rows, task.evaluator, task.exact_objective, int(queries), first):
            self.ranked = standings
            yield standings[0]

    def standings(self, count: int | None) -> list[Standing]:
        """Return the best candidates, by the best evidence that there is so far."""
        return self.ranked[:count] or self._validated(count) or self.candidates.unranked(count)

    def leader(self) -> Standing:
        """Return what the log of a step names as the best so far."""
        return (self._validated(1) or self.candidates.by_steps(1))[0]

    def _validated(self, count: int | None) -> list[Standing]:
        ranked = sorted(self.history.validated.items(), key=lambda item: item[1], reverse=True)[:count]
        return [Standing(self.candidates.named(text), reward, len(self._validation)) for text, (_, reward) in ranked]

    def _validate(self) -> None:
        task = self.task
        rows = self._validation
        prompt = self.candidates.greedy()
        queries = grid([prompt], rows)
        room = task.budget.max_queries - task.budget.queries - task.choice_cost
        is_affordable = task.evaluator.cost(task.exact_objective.question, queries) <= room
        with holding():
            if rows and is_affordable and prompt.text not in self.history.validated:
                replies = task.evaluator.ask(task.exact_objective.question, queries)
                reward = task.exact_objective.reward(replies, rows)
                self.history.validated[prompt.text] = (task.validation_score(replies, rows), reward)
            self.history.validated_step = self.history.step


def last_round_rows(
    train: Sequence[Example], dev: Sequence[Example], queries: int, first: int, finalists: int
) -> list[Example]:
    """Return the starts of train and dev. They are so few that `queries` would pay for `finalists` prompts on all."""
    total = min(len(train) + len(dev), max(queries // finalists, min(first, queries)))
    from_dev = min(len(dev), max(total // 2, total - len(train)))
    return [*train[: total - from_dev], *dev[:from_dev]]


def successive_halving(
    entrants: Sequence[PromptSource],
    rows: Sequence[Example],
    evaluator: Evaluator,
    objective: Objective,
    queries: int,
    first: int,
) -> Iterator[list[Standing]]:
    """Score many prompts on a few rows, and the better ones on more. Yield the standings after each round.

    `entrants` comes best guess first. The rounds begin with `first` rows or more, and double them.
    """
    sizes = [len(rows)]
    while sizes[0] // 2 >= first:
        sizes.insert(0, sizes[0] // 2)

    budget = evaluator.budget
    end = budget.queries + queries
    standings: list[Standing] = []
    for index, size in enumerate(sizes if rows else []):
        # With half the prompts on twice the rows, each later round costs half of what the first does.
        fraction = 2 / (len(sizes) + 1) if index == 0 else 1 / (len(sizes) - index)
        left = min(end - budget.queries, budget.left()) * fraction
        affordable = []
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
