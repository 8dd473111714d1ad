"""The one deadline of a run. Work that a run can do without is an `attempt`, which is dropped when its time is up."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

# Each part of a run leaves this fraction of `budget.minutes` for what follows it. The last is for the report.
KEPT = {"search": 0.38, "choice": 0.26, "final evaluation": 0.06}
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
        self.begin("search")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        """The seconds that the work under way may still take."""
        return min(self.started + self.repeated + self.limit - self._kept, STOP_AT.get()) - time.monotonic()

    def begin(self, part: str) -> None:
        """Beyond two minutes, only a quarter of the limit counts towards what is kept."""
        self._kept = KEPT[part] * min(self.limit, 90 + self.limit / 4) if math.isfinite(self.limit) else 0.0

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
