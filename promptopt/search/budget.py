"""A run's limits on queries, time, tokens and steps."""

import math
from collections.abc import Callable

from promptopt.deadline import Deadline
from promptopt.models.model import Usage
from promptopt.search.state import History, State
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
    """What a search may spend, and what it has spent. Only the evaluator charges it."""

    def __init__(self, settings: BudgetSettings, classes: int, usage: Usage | None = None, race: float = 0.0) -> None:
        """`race` is the share of each limit that is kept for successive halving."""
        self.settings = settings
        self.race = race
        automatic = TWO_CLASS_QUERIES + QUERIES_FOR_ANOTHER_CLASS * max(classes - 2, 0)
        self.max_queries: float = automatic if settings.queries == "auto" else settings.queries or math.inf
        # Stages that take a share of the budget need a number even when queries are unlimited.
        self.nominal = int(automatic if math.isinf(self.max_queries) else self.max_queries)
        self.max_tokens = settings.tokens or math.inf
        self.deadline = Deadline(settings.minutes)
        self.usage = usage or Usage()
        # The queries and seconds when the proposal, and then the steps, began. Earlier queries had another pace.
        self.paced_from = (0, 0.0)
        self.on_spend: Callable[[], object] | None = None
        self.stage_tokens = 0
        self.restart()

    @property
    def tokens(self) -> int:
        return self.usage.tokens - self._tokens_before

    def restart(self, queries: int = 0, tokens: int = 0) -> None:
        self.queries = queries
        self._tokens_before = self.usage.tokens - tokens

    def end_stages(self) -> None:
        """Queries count from here on, and the search has only the tokens that the stages before it have left."""
        self.stage_tokens = self.tokens
        self.max_tokens = max(1, self.max_tokens - self.stage_tokens)
        self.restart()

    def restore(self, state: State) -> None:
        """Go on from a checkpoint. The time since then, in this process or a killed one, is not held against it."""
        deadline = self.deadline
        deadline.started -= max(0.0, state.seconds - deadline.seconds)
        deadline.repeated = deadline.seconds - state.seconds
        self.paced_from = (state.paced_from[0], state.paced_from[1] + deadline.repeated)
        self.restart(state.queries, state.tokens)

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
        asked = self.queries - self.paced_from[0]
        taken = self.deadline.seconds - self.paced_from[1]
        in_time = self.deadline.left * asked / taken if asked and taken else math.inf
        in_tokens = (self.max_tokens - self.tokens) / self._tokens_for(1) if self.tokens else math.inf
        return max(0.0, min(self.max_queries - self.queries, in_time, in_tokens))

    def limit_reached(self, history: History, queries: int) -> str | None:
        """The limit, if any, that forbids a step which needs this many more queries."""
        limits = self.settings
        usable = 1 - self.race
        reached = {
            "steps": limits.steps is not None and history.step >= limits.steps,
            "queries": self.queries + queries > usable * self.max_queries,
            "minutes": self._fraction_of_time() > usable,
            "tokens": self.tokens + self._tokens_for(queries) > usable * self.max_tokens,
            "patience": limits.patience and history.step - history.best_trend_step >= limits.patience,
            "exhausted": history.idle_steps >= IDLE_STEPS,
        }
        return next((reason for reason, met in reached.items() if met), None)

    def fraction_paced(self) -> float:
        """The share used of the limits that cannot be planned for: time and tokens."""
        return max(self._fraction_of_time(), self.tokens / self.max_tokens)

    def fraction_used(self, step: int) -> float:
        """How far along the run is, by the limit that is nearest."""
        by_steps = (1 - self.race) * step / (self.settings.steps or math.inf)
        return min(1.0, max(self.queries / self.max_queries, self.fraction_paced(), by_steps))

    def progress(self, step: int) -> float:
        """How near the steps are to their end. With patience alone, the usual number of queries stands in for it."""
        limits = self.settings
        limited = limits.queries or limits.steps or limits.minutes or limits.tokens
        return min(1.0, (self.fraction_used(step) if limited else self.queries / self.nominal) / (1 - self.race))

    def since_first_step(self, progress: float) -> float:
        """`progress`, without what the set-up took."""
        start = self.paced_from[0] / self.max_queries / (1 - self.race)
        return max(0.0, progress - start) / (1 - start) if start < 1 else 1.0

    def _fraction_of_time(self) -> float:
        taken = self.deadline.seconds - self.paced_from[1]
        return taken / (taken + self.deadline.left) if self.deadline.left > 0 else 1.0

    def _tokens_for(self, queries: int) -> float:
        return TOKEN_MARGIN * queries * self.tokens / max(self.queries, 1)
