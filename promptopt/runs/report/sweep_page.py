"""What a sweep's page shows, gathered from its folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from promptopt.runs.learning import SERIES, Curve, Lead, leads_over_random, learning_curves
from promptopt.runs.pooling import Outcome, Pool, pool_outcomes
from promptopt.runs.report.charts import Axis, Curves, banded, score_axis
from promptopt.runs.sweep import assignments, by_scores, largest_score, read_outcomes, read_sweep

# Settings that differ in these have rewards that cannot be compared, and so get charts of their own.
REWARD_KEYS = ("task", "task_lm", "data", "config")
# The stylesheets have this many colours for lines.
COLOURS = 8


@dataclass(frozen=True)
class Section:
    """The jobs of a sweep whose scores can be compared."""

    # None for the settings with no scores yet.
    split: str | None
    names: tuple[str, ...]
    pools: list[Pool]
    axis: Axis

    @property
    def largest(self) -> float:
        return largest_score(self.pools)


@dataclass(frozen=True)
class Learning:
    """The learning curves of settings with the same reward."""

    title: str
    # Each setting's name, by the class of its line.
    legend: dict[str, str]
    # By the fields of a step's log.
    charts: dict[str, Curves]


@dataclass(frozen=True)
class SweepPage:
    """All that sweep.html shows."""

    name: str
    overrides: list[str]
    sections: list[Section]
    outcomes: list[Outcome]
    curves: list[Curve]
    learning: list[Learning]
    leads: list[Lead]


def sweep_page(path: Path) -> SweepPage:
    outcomes, sections = read_outcomes(path), []
    for names, pools in by_scores(pool_outcomes(outcomes)).items():
        drawn = [score for pool in pools for score in (*pool.headline.values, pool.empty, pool.manual)]
        axis = score_axis(names[0], (score for score in drawn if score is not None))
        by_split = {split: [pool for pool in pools if pool.split == split] for split in ("test", "dev", None)}
        sections += [Section(split, names, group, axis) for split, group in by_split.items() if group]
    name, curves, leads = path.resolve().name, learning_curves(path, outcomes), leads_over_random(outcomes)
    return SweepPage(name, read_sweep(path).overrides, sections, outcomes, curves, _learning(curves), leads)


def _learning(curves: Sequence[Curve]) -> list[Learning]:
    groups: dict[str, dict[str, Curve]] = {}
    for curve in curves:
        shared = {key: value for key, value in curve.setting if key.lstrip("+").split(".")[0] in REWARD_KEYS}
        own = {key: value for key, value in curve.setting if key not in shared}
        groups.setdefault(assignments(shared), {})[assignments(own) or "all jobs"] = curve
    return [
        _chart(title, dict(list(group.items())[start : start + COLOURS]))
        for title, group in groups.items()
        for start in range(0, len(group), COLOURS)
    ]


def _chart(title: str, curves: dict[str, Curve]) -> Learning:
    lines = {f"line-{index}": curve for index, curve in enumerate(curves.values())}
    charts = {
        name: banded({key: [x.tolist() for x in (curve.queries, *curve.band(name))] for key, curve in lines.items()})
        for name in SERIES
    }
    return Learning(title, dict(zip(lines, curves, strict=True)), charts)
