"""What a sweep's page shows, gathered from its folder."""

from dataclasses import dataclass
from pathlib import Path

from promptopt.runs.pooling import Outcome, Pool, pool_outcomes
from promptopt.runs.report.charts import Axis, accuracy_axis
from promptopt.runs.sweep import read_outcomes, read_sweep


@dataclass(frozen=True)
class SweepPage:
    name: str
    overrides: list[str]
    # Test first, then dev, then the settings with no scores yet, under None.
    pools: dict[str | None, list[Pool]]
    axis: Axis
    outcomes: list[Outcome]


def sweep_page(path: Path) -> SweepPage:
    outcomes = read_outcomes(path)
    pools = pool_outcomes(outcomes)
    by_split = {split: [pool for pool in pools if pool.split == split] for split in ("test", "dev", None)}
    drawn = [share for pool in pools for share in (*pool.accuracy.values, pool.empty, pool.manual)]
    return SweepPage(
        name=path.resolve().name,
        overrides=read_sweep(path).overrides,
        pools={split: group for split, group in by_split.items() if group},
        axis=accuracy_axis(share for share in drawn if share is not None),
        outcomes=outcomes,
    )
