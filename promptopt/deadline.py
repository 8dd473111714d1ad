"""The one deadline of a run. Work that a run can do without is an `attempt`, which is dropped when its time is up."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

# The final evaluation keeps this fraction of a short limit. Of a long one it keeps a minute and a smaller fraction.
KEPT_OF_A_SHORT_LIMIT = 0.35
KEPT_OF_A_LONG_LIMIT = 0.1
# Work on as many rows as fit grows by at most this factor at a time, and plans to use this much of its time.
GROWTH = 8
PLANNED = 0.85

# When the attempt that is under way must stop, by `time.monotonic`.
STOP_AT = ContextVar("stop_at", default=math.inf)


class OutOfTime(BaseException):
    """An attempt's time is up. Like Ctrl-C it is no `Exception`, so that no handler takes it for a model's failure."""


def check_time(needed: float = 0.0) -> None:
    """Drop the attempt that is under way, if any, unless it has `needed` seconds left. Models call this each batch."""
    if time.monotonic() + needed > STOP_AT.get():
        raise OutOfTime


class Deadline:
    """It is the run's clock, and divides `budget.minutes` between the stages. Without a limit, all work is done."""

    def __init__(self, minutes: float | None) -> None:
        self.limit = 60 * (minutes or math.inf)
        self.started = time.monotonic()
        # In a resumed run, these seconds count in reports but not towards the limit, since their work is repeated.
        self.repeated = 0.0
        self.left_out: list[str] = []
        self._kept = min(KEPT_OF_A_SHORT_LIMIT * self.limit, 60 + KEPT_OF_A_LONG_LIMIT * self.limit) if minutes else 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        """The seconds that the work under way may still take."""
        return min(self.started + self.repeated + self.limit - self._kept, STOP_AT.get()) - time.monotonic()

    def begin_final_evaluation(self) -> None:
        self._kept = 0

    @contextmanager
    def attempt(self, what: str | None, share: float = 1.0) -> Iterator[None]:
        """Give the block this share of the time left. If that is too little, drop it, and list `what` as left out.

        The block stops between two batches of a model. So it must assign its results last, and must not yield.
        """
        token = STOP_AT.set(time.monotonic() + share * self.left)
        try:
            yield
        except OutOfTime:
            self.left_out += [what] if what else []
        finally:
            STOP_AT.reset(token)

    def as_many_as_fit(self, what: str, total: int, work: Callable[[int], Result], share: float, fewest: int) -> Result:
        """Return `work(count)` for as many of `total` rows as fit in this share of the time left.

        `fewest` are always done. The work is repeated for growing counts, of which the cache has the earlier rows.
        """
        if math.isinf(self.limit):
            return work(total)
        began = time.monotonic()
        end = began + share * self.left
        done = min(total, fewest)
        result = work(done)
        while done < total:
            now = time.monotonic()
            affordable = PLANNED * (end - now) * max(done, 1) / max(now - began, 1e-9)
            count = min(total, GROWTH * max(done, 2), done + int(affordable))
            if count < total and count <= done + done // GROWTH:
                break
            with self.attempt(None, (end - now) / self.left):
                result = work(count)
                done = count
            if done < count:
                break
        if done < total:
            self.left_out.append(f"{total - done:,} of the {total:,} {what}")
        return result
