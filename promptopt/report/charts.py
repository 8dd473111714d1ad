"""The geometry of the charts. Positions are percentages, so a chart stretches but its text does not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.runs.formatting import SHARES

MAX_POINTS = 300


@dataclass(frozen=True)
class Axis:
    """The range and the ticks of a chart's axis."""

    ticks: tuple[float, ...]
    # Shares are labelled in per cent.
    label_scale: int = 1

    def at(self, value: float) -> float:
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)

    def label(self, tick: float) -> str:
        if self.ticks[1] - self.ticks[0] < 1000 or not tick:
            return f"{tick:,.8g}"
        return f"{tick / 1e6:g}M" if self.ticks[-1] >= 1e6 else f"{tick / 1e3:g}k"


@dataclass(frozen=True)
class Curves:
    """Each series has its line and the edges of any band, as (x, y) positions with y measured from the top."""

    x: Axis
    y: Axis
    lines: dict[str, list[list[tuple[float, float]]]]
    steps_a_point: int


def axis_over(values: Sequence[float], intervals: int = 5) -> Axis:
    """Round ticks that enclose the values."""
    low = min(values)
    high = max(values)
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-9):
        high = low + max(1, abs(low) / 10)
    least = (high - low) / intervals
    power = 10.0 ** math.floor(math.log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least * (1 - 1e-9))
    first = math.floor(round(low / step, 9))
    last = math.ceil(round(high / step, 9))
    return Axis(tuple(round(index * step, 12) for index in range(first, last + 1)))


def score_axis(name: str, scores: Iterable[float]) -> Axis:
    """A score in per cent gets an axis of ten points or more, so that a tiny gap does not look large."""
    values = list(scores) or [0, 1]
    if name not in SHARES:
        return axis_over(values, intervals=6)
    return Axis(axis_over([max(0, min(values) - 0.05), min(1, max(values) + 0.05)], intervals=6).ticks, 100)


def curves(series: Mapping[str, Sequence[Sequence[float]]]) -> Curves:
    """Each of the series has its x values, its line, and any lower and upper edge of a band around that.

    A long run's steps are averaged in groups, which keeps the page small and the lines readable.
    """
    xs = [across for own, *_ in series.values() for across in own]
    size = math.ceil(max(len(own) for own, *_ in series.values()) / MAX_POINTS)
    thinned = {
        name: [[float(np.mean(values[at : at + size])) for at in range(0, len(values), size)] for values in own]
        for name, own in series.items()
    }
    # Where the proposal took most of the queries, an axis from 0 would leave the steps a sliver.
    x = axis_over(xs if 2 * min(xs) > max(xs) > min(xs) else [0, *xs], intervals=6)
    y = axis_over([height for _, *lines in thinned.values() for line in lines for height in line], intervals=7)

    def placed(across: float, up: float) -> tuple[float, float]:
        return x.at(across), round(100 - y.at(up), 2)

    lines = {name: [list(map(placed, own, line)) for line in rest] for name, (own, *rest) in thinned.items()}
    return Curves(x, y, lines, size)
