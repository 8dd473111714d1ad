"""A run's limits on queries, time, tokens and steps."""

import math
import time
from collections.abc import Callable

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
# However long start-up and the final evaluation take, the search keeps this share of `budget.minutes`.
LEAST_TIME = 0.1


class Budget:
    """What a run may spend, and what it has spent. Only the evaluator charges it.

    In the methods, `race` is the share of each limit that is kept for successive halving.
    """

    def __init__(self, settings: BudgetSettings, classes: int, usage: Usage | None = None) -> None:
        self.settings = settings
        automatic = TWO_CLASS_QUERIES + QUERIES_FOR_ANOTHER_CLASS * max(classes - 2, 0)
        self.max_queries: float = automatic if settings.queries == "auto" else settings.queries or math.inf
        # Stages that take a share of the budget need a number even when queries are unlimited.
        self.nominal = int(automatic if math.isinf(self.max_queries) else self.max_queries)
        self.max_seconds = 60 * (settings.minutes or math.inf)
        self.max_tokens = settings.tokens or math.inf
        self.usage = usage or Usage()
        # The queries and seconds when the steps began. Earlier queries may have been far cheaper.
        self.paced_from = (0, 0.0)
        # Time that was spent after a checkpoint which the run then went back to. It counts in reports, not in limits.
        self.lost_seconds = 0.0
        # Work after the search, in queries and in seconds. It is not charged, but must fit within `budget.minutes`.
        self.work_after = 0
        self.seconds_after = 0.0
        self.on_spend: Callable[[], object] | None = None
        self.carry_on_from(0, 0.0, 0)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def tokens(self) -> int:
        return self.usage.tokens - self._tokens_before

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.lost_seconds

    @property
    def search_seconds(self) -> float:
        """The time limit, less what `work_after` will take at the pace so far."""
        return _less(self.max_seconds, self.seconds_after + self.work_after * (self._pace() if self.queries else 0))

    def queries_for(self, use: str) -> int:
        return int(round(FRACTIONS[use] * self.nominal, 6))

    def _pace(self) -> float:
        """The seconds that a query takes."""
        queries, seconds = self.paced_from if self.queries > self.paced_from[0] else (0, 0.0)
        return (self.seconds - seconds) / max(self.queries - queries, 1)

    def start_clock(self, waited: float) -> None:
        """`waited` is the time that the command has taken so far, which counts towards `budget.minutes`."""
        self.max_seconds = _less(self.max_seconds, waited)
        self.carry_on_from(0, 0.0, 0)

    def add_lost_time(self, spent: float) -> None:
        """`spent` is the most time that the run is known to have taken before this process began."""
        self.lost_seconds += max(0.0, spent - self.total_seconds)

    def carry_on_from(self, queries: int, seconds: float, tokens: int) -> None:
        self.queries = queries
        self._started = time.monotonic() - seconds
        self._tokens_before = self.usage.tokens - tokens

    def spend(self, queries: int) -> None:
        self.queries += queries
        if self.on_spend:
            self.on_spend()

    def tokens_for(self, queries: int) -> float:
        return TOKEN_MARGIN * queries * self.tokens / max(self.queries, 1)

    def left(self) -> float:
        """The queries that still fit: in number and, at the pace so far, in time and in tokens."""
        in_time = (self.search_seconds - self.seconds) / self._pace()
        in_tokens = (self.max_tokens - self.tokens) / self.tokens_for(1) if self.tokens else math.inf
        return max(0.0, min(self.max_queries - self.queries, in_time, in_tokens))

    def limit_reached(self, history: History, queries: int, race: float) -> str | None:
        """The limit, if any, that forbids a step which needs this many more queries."""
        limits = self.settings
        reached = {
            "steps": limits.steps is not None and history.step >= limits.steps,
            "queries": self.queries + queries > (1 - race) * self.max_queries,
            "minutes": self.seconds > (1 - race) * self.search_seconds,
            "tokens": self.tokens + self.tokens_for(queries) > (1 - race) * self.max_tokens,
            "patience": limits.patience and history.step - history.best_trend_step >= limits.patience,
            "exhausted": history.idle_steps >= IDLE_STEPS,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def fraction_paced(self) -> float:
        """The share used of the limits that cannot be planned for: time and tokens."""
        return max(self.seconds / self.max_seconds, self.tokens / self.max_tokens)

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
        queries, seconds = self.paced_from
        start = max(queries / self.max_queries, seconds / self.max_seconds) / (1 - race)
        return max(0.0, progress - start) / (1 - start) if start < 1 else 1.0


def _less(limit: float, taken: float) -> float:
    return max(limit - taken, LEAST_TIME * limit)
