"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import math
import sys
import time
from contextlib import suppress

from tqdm import tqdm

LINE_SECONDS = 15


class Progress:
    """The share of some work that is done, and the time that the rest should take."""

    def __init__(self, title: str, shown: bool, start: float = 0.0, quiet_at_first: bool = False) -> None:
        """With `quiet_at_first`, short work prints no line in a log."""
        self._title = title
        self._start = start
        self._started = time.monotonic()
        self._last_line = self._started if quiet_at_first else -float("inf")
        self._lines = shown and not sys.stderr.isatty() and "ipykernel" not in sys.modules
        self._bar = tqdm(
            desc=title,
            total=1.0,
            bar_format="{desc} {percentage:3.0f}% |{bar:12}|{postfix}",
            disable=self._lines or not shown,
            leave=False,
            dynamic_ncols=True,
        )

    def show(self, fraction: float, note: str = "") -> None:
        now = time.monotonic()
        done = fraction - self._start
        left = tqdm.format_interval((now - self._started) * (1 - fraction) / done) if done > 0 else "?"
        text = f"{left} left" + (f", {note}" if note else "")
        # A closed terminal or pipe must not end a run.
        with suppress(OSError):
            self._bar.n = fraction
            self._bar.set_postfix_str(text)
            if self._lines and now - self._last_line >= LINE_SECONDS:
                self._last_line = now
                print(f"{self._title} {fraction:4.0%}, {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()


class RowProgress(Progress):
    """Progress through a known number of rows."""

    def __init__(self, title: str, shown: bool, total: int, seconds: float = math.inf) -> None:
        """The work ends after `seconds` even if rows are left."""
        super().__init__(title, shown, quiet_at_first=True)
        self._done = 0
        self._total = total
        self._seconds = max(seconds, 1.0)

    def advance(self, rows: int) -> None:
        self._done += rows
        self.show(min(1.0, max(self._done / self._total, (time.monotonic() - self._started) / self._seconds)))
