"""Selection: picking the run's result from all that the search has tried."""

from collections.abc import Iterator

from promptopt.interrupts import holding
from promptopt.search.budget import SPENT
from promptopt.search.candidates import Candidates
from promptopt.search.evaluator import grid
from promptopt.search.reading import Reading
from promptopt.search.successive_halving import Standing, successive_halving

VALIDATION_ROWS = 512


class Selection:
    """It ranks the candidates by successive halving or, with `search.race=0`, as the paper does.

    The paper scores the policy's greedy prompt on dev every few steps, and keeps the best of those.
    """

    def __init__(self, candidates: Candidates, reading: Reading) -> None:
        self.reading = reading
        self.candidates, self.problem, self.history = candidates, candidates.problem, candidates.history
        self.settings, self.context = candidates.settings, self.problem.context
        self._validation = self.context.dev[: min(VALIDATION_ROWS, self.context.budget.share("validation"))]
        self._ranked: list[Standing] = []
        # The share of the budget that is kept for halving. A task without data has one row, which cannot be doubled.
        self.share = self.settings.race if len(self.context.train) > 1 else 0.0

    @property
    def reserved(self) -> int:
        """The queries that the steps must leave over, beside the share of successive halving."""
        if not self.settings.race:
            return self.reading.choice_cost + len(self._validation)
        return self.reading.choice_cost + (
            0 if self.share else min(self.settings.prompts, self.context.budget.nominal // 4)
        )

    def validate_if_due(self) -> None:
        if not self.settings.race and self.history.step >= self.history.validated_step + self.settings.validate_every:
            self._validate()

    def run(self, stop_reason: str) -> Iterator[None]:
        """Settle the standings, yielding after each round of successive halving."""
        if self.context.budget.settings.steps == 0:
            self._ranked = [Standing(self.reading.start, 0.0, 0)]
        elif self.settings.race:
            yield from self._halve(stop_reason)
        else:
            self._validate()
        standings = self.standings(None)
        best = self.reading.choose(standings[0].prompt)
        first = next((each for each in standings if each.prompt == best), Standing(best, 0.0, 0))
        self._ranked = [first, *(each for each in standings if each is not first)]

    def standings(self, count: int | None) -> list[Standing]:
        """The best candidates, by the best evidence that there is so far."""
        return self._ranked[:count] or self._validated(count) or self.candidates.unranked(count)

    def leader(self) -> Standing:
        """What the log of a step names as the best so far."""
        return (self._validated(1) or self.candidates.by_steps(1))[0]

    def _validated(self, count: int | None) -> list[Standing]:
        ranked = sorted(self.history.validated.items(), key=lambda item: item[1], reverse=True)[:count]
        return [Standing(self.candidates.named(text), reward, len(self._validation)) for text, (_, reward) in ranked]

    def _halve(self, stop_reason: str) -> Iterator[None]:
        problem, context, share = self.problem, self.context, self.settings.race
        queries = context.budget.left() - self.reading.choice_cost
        # A search that stopped early gets a selection of a matching size.
        if stop_reason not in SPENT:
            queries = min(queries, context.budget.queries * share / (1 - share))
        first = max(2 * min(context.minibatches.size, 24), problem.fewest_rows)
        asking = (context.evaluator, problem.selection_objective)
        rounds = successive_halving(
            self.candidates.entrants(),
            context.train,
            context.dev,
            *asking,
            int(queries),
            first,
            problem.last_round_prompts,
        )
        for standings in rounds:
            self._ranked = standings
            yield

    def _validate(self) -> None:
        evaluator, objective, history = self.context.evaluator, self.problem.selection_objective, self.history
        prompt, rows = self.candidates.greedy(), self._validation
        queries = grid([prompt], rows)
        room = evaluator.budget.max_queries - evaluator.budget.queries - self.reading.choice_cost
        with holding():
            if rows and prompt.text not in history.validated and evaluator.cost(objective.question, queries) <= room:
                replies = evaluator.ask(objective.question, queries)
                history.validated[prompt.text] = (
                    self.problem.validation_score(replies, rows),
                    objective.reward(replies, rows),
                )
            history.validated_step = history.step
