"""A run's limits on queries, time, tokens and steps."""

import math
from collections.abc import Callable

from promptopt.deadline import Deadline
from promptopt.models.model import Usage
from promptopt.search.state import History
from promptopt.settings import BudgetSettings

TWO_CLASS_QUERIES = 12_000
QUERIES_FOR_ANOTHER_CLASS = 500
# A query's tokens are known only afterwards, so plans allow for this much more than the mean so far.
TOKEN_MARGIN = 1.2
# A policy that brings no new query for this many steps has nothing left to offer.
IDLE_STEPS = 25
# The reasons to stop which mean that the budget was spent.
SPENT = ("queries", "minutes", "tokens")


# These fractions of the queries go to work before the steps. `search.race` is kept for selection.
FRACTIONS = {
    # The rows of one trial, in choosing label words and a layout.
    "label words": 1 / 56,
    "label words without steps": 1 / 16,
    "layout": 1 / 240,
    # Proposing a vocabulary, in one of these ways.
    "likely words": 1 / 50,
    "cloze": 1 / 25,
    "screening": 1 / 4,
    "climbing to an answer": 1 / 2,
    "climbing to a rewrite": 9 / 10,
    "precision": 1 / 10,
    # The rows of one validation, and the pseudo-labelled rows on which a new instruction must beat the starting one.
    "validation": 1 / 4,
    "duel": 1 / 16,
}


class Budget:
    """What a search may spend, and what it has spent. Only the evaluator charges it.

    In the methods, `race` is the share of each limit that is kept for successive halving.
    """

    def __init__(self, settings: BudgetSettings, classes: int, usage: Usage | None = None) -> None:
        self.settings = settings
        automatic = TWO_CLASS_QUERIES + QUERIES_FOR_ANOTHER_CLASS * max(classes - 2, 0)
        self.max_queries: float = automatic if settings.queries == "auto" else settings.queries or math.inf
        # Stages that take a share of the budget need a number even when queries are unlimited.
        self.nominal = int(automatic if math.isinf(self.max_queries) else self.max_queries)
        self.max_tokens = settings.tokens or math.inf
        self.deadline = Deadline(settings.minutes)
        self.usage = usage or Usage()
        self.queries = 0
        # The queries and seconds when the proposal, and then the steps, began. Earlier queries had another pace.
        self.paced_from = (0, 0.0)
        # Time that was spent after a checkpoint which the run then went back to. It counts in reports, not in limits.
        self.lost_seconds = 0.0
        self.on_spend: Callable[[], object] | None = None
        self.count_tokens_from(0)

    @property
    def tokens(self) -> int:
        return self.usage.tokens - self._tokens_before

    @property
    def total_seconds(self) -> float:
        return self.deadline.seconds + self.lost_seconds

    def count_tokens_from(self, tokens: int) -> None:
        self._tokens_before = self.usage.tokens - tokens

    def restart_pace(self) -> None:
        self.paced_from = (self.queries, self.deadline.seconds)

    def queries_for(self, use: str) -> int:
        return int(round(FRACTIONS[use] * self.nominal, 6))

    def spend(self, queries: int) -> None:
        self.queries += queries
        if self.on_spend:
            self.on_spend()

    def left(self) -> float:
        """The queries that still fit: in number and, at the pace so far, in time and in tokens."""
        in_time = self.deadline.left / self._seconds_for(1) if self._seconds_for(1) else math.inf
        in_tokens = (self.max_tokens - self.tokens) / self._tokens_for(1) if self.tokens else math.inf
        return max(0.0, min(self.max_queries - self.queries, in_time, in_tokens))

    def limit_reached(self, history: History, queries: int, race: float) -> str | None:
        """The limit, if any, that forbids a step which needs this many more queries."""
        limits = self.settings
        reached = {
            "steps": limits.steps is not None and history.step >= limits.steps,
            "queries": self.queries + queries > (1 - race) * self.max_queries,
            "minutes": self._fraction_of_time() > 1 - race or self._seconds_for(queries) > self.deadline.left,
            "tokens": self.tokens + self._tokens_for(queries) > (1 - race) * self.max_tokens,
            "patience": limits.patience and history.step - history.best_trend_step >= limits.patience,
            "exhausted": history.idle_steps >= IDLE_STEPS,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def fraction_paced(self) -> float:
        """The share used of the limits that cannot be planned for: time and tokens."""
        return max(self._fraction_of_time(), self.tokens / self.max_tokens)

    def fraction_used(self, step: int, race: float) -> float:
        """How far along the run is, by the limit that is nearest."""
        by_steps = (1 - race) * step / (self.settings.steps or math.inf)
        return min(1.0, max(self.queries / self.max_queries, self.fraction_paced(), by_steps))

    def progress(self, step: int, race: float) -> float:
        """How near the steps are to their end. With patience alone, the usual number of queries stands in for it."""
        limits = self.settings
        limited = limits.queries or limits.steps or limits.minutes or limits.tokens
        return min(1.0, (self.fraction_used(step, race) if limited else self.queries / self.nominal) / (1 - race))

    def since_first_step(self, progress: float, race: float) -> float:
        """`progress`, without what the set-up took."""
        start = self.paced_from[0] / self.max_queries / (1 - race)
        return max(0.0, progress - start) / (1 - start) if start < 1 else 1.0

    def _fraction_of_time(self) -> float:
        taken = self.deadline.seconds - self.paced_from[1]
        return taken / (taken + self.deadline.left) if self.deadline.left > 0 else 1.0

    def _seconds_for(self, queries: int) -> float:
        asked = self.queries - self.paced_from[0]
        return queries * (self.deadline.seconds - self.paced_from[1]) / asked if asked else 0.0

    def _tokens_for(self, queries: int) -> float:
        return TOKEN_MARGIN * queries * self.tokens / max(self.queries, 1)
