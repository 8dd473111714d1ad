"""What a sweep's page shows, gathered from its folder."""

from dataclasses import dataclass
from pathlib import Path

from promptopt.runs.pooling import Outcome, Pool, pool_outcomes
from promptopt.runs.report.charts import Axis, score_axis
from promptopt.runs.sweep import by_scores, read_outcomes, read_sweep


@dataclass(frozen=True)
class Section:
    """The jobs of a sweep whose scores can be compared."""

    # None for the settings with no scores yet.
    split: str | None
    names: tuple[str, ...]
    pools: list[Pool]
    axis: Axis


@dataclass(frozen=True)
class SweepPage:
    """All that sweep.html shows."""

    name: str
    overrides: list[str]
    sections: list[Section]
    outcomes: list[Outcome]


def sweep_page(path: Path) -> SweepPage:
    outcomes, sections = read_outcomes(path), []
    for names, pools in by_scores(pool_outcomes(outcomes)).items():
        drawn = [score for pool in pools for score in (*pool.headline.values, pool.empty, pool.manual)]
        axis = score_axis(names[0], (score for score in drawn if score is not None))
        by_split = {split: [pool for pool in pools if pool.split == split] for split in ("test", "dev", None)}
        sections += [Section(split, names, group, axis) for split, group in by_split.items() if group]
    return SweepPage(path.resolve().name, read_sweep(path).overrides, sections, outcomes)
