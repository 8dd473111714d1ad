"""The one owner of a run's queries and time."""

import math
import time

from promptopt.settings import BudgetSettings

TWO_CLASS_QUERIES = 12_000
QUERIES_FOR_ANOTHER_CLASS = 500


class Budget:
    def __init__(self, settings: BudgetSettings, classes: int) -> None:
        self.settings = settings
        automatic = TWO_CLASS_QUERIES + QUERIES_FOR_ANOTHER_CLASS * (classes - 2)
        self.max_queries: float = automatic if settings.queries == "auto" else settings.queries or math.inf
        # Stages that take a share of the budget need a number even when queries are unlimited.
        self.nominal = int(automatic if math.isinf(self.max_queries) else self.max_queries)
        self.max_seconds = 60 * (settings.minutes or math.inf)
        self.queries = 0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def carry_on_from(self, queries: int, seconds: float) -> None:
        self.queries = queries
        self._started = time.monotonic() - seconds

    def spend(self, queries: int) -> None:
        self.queries += queries

    def left(self) -> float:
        """The queries that still fit, in number and, at the pace so far, in time."""
        in_time = (self.max_seconds - self.seconds) * max(self.queries, 1) / self.seconds
        return max(0.0, min(self.max_queries - self.queries, in_time))

    def fraction_used(self, step: int, race: float) -> float:
        """How far along the run is, by the limit that is nearest."""
        by_steps = (1 - race) * step / (self.settings.steps or math.inf)
        return min(1.0, max(self.queries / self.max_queries, self.seconds / self.max_seconds, by_steps))
