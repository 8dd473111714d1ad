"""The geometry of the charts. Positions are percentages, so a chart stretches but its text does not."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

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
    """`lines` holds each line's (x, y) positions, with y measured from the top as in SVG."""

    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]
    steps_a_point: int
    # For some of the lines, the outline of a band around it.
    bands: dict[str, list[tuple[float, float]]] = field(default_factory=dict)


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


def curves(xs: Sequence[float], series: Mapping[str, Sequence[float]]) -> Curves:
    """A long run's steps are averaged in groups, which keeps the page small and the lines readable."""
    size = math.ceil(len(xs) / MAX_POINTS)

    def thinned(values: Sequence[float]) -> list[float]:
        return [fmean(values[start : start + size]) for start in range(0, len(values), size)]

    heights = {name: thinned(values) for name, values in series.items()}
    # Where the proposal took most of the queries, an axis from 0 would leave the steps a sliver.
    x = axis_over(xs if 2 * xs[0] > xs[-1] > xs[0] else [0, *xs], intervals=6)
    y = axis_over([height for line in heights.values() for height in line], intervals=7)
    return Curves(x, y, {name: _placed(x, y, thinned(xs), line) for name, line in heights.items()}, size)


def banded(series: Mapping[str, Sequence[Sequence[float]]]) -> Curves:
    """Each of the series has its x values, its line, and the lower and the upper edge of its band."""
    x = axis_over([0, *(xs[-1] for xs, *_ in series.values())], intervals=6)
    y = axis_over([height for _, *lines in series.values() for line in lines for height in line], intervals=7)
    lines = {name: _placed(x, y, xs, line) for name, (xs, line, _, _) in series.items()}
    bands = {
        name: _placed(x, y, xs, low) + _placed(x, y, xs, high)[::-1] for name, (xs, _, low, high) in series.items()
    }
    return Curves(x, y, lines, 1, bands)


def _placed(x: Axis, y: Axis, xs: Sequence[float], ys: Sequence[float]) -> list[tuple[float, float]]:
    return [(x.at(across), round(100 - y.at(up), 2)) for across, up in zip(xs, ys, strict=True)]
