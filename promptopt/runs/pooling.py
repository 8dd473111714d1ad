"""Pooling a sweep's jobs over seeds and splits."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Job, Metrics, Result

# Jobs that differ only in these keys repeat one experiment.
_REPEATS = ("seed", "data.seed", "data.split")
# The swept keys and their values, without those.
Setting = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Outcome:
    """How far a job got. `error` is its own, or the reason why its result cannot be read."""

    job: Job
    result: Result | None
    error: str | None

    @property
    def finished(self) -> bool:
        return self.result is not None and self.result.stop_reason != "interrupted"

    @property
    def split(self) -> str | None:
        """The split that it reports, or None if it failed, has not finished or had no labelled rows."""
        return self.result.reported_split if self.result and self.finished else None

    @property
    def metrics(self) -> Metrics | None:
        return self.result.metrics[self.split] if self.result and self.split else None

    def baseline(self, name: str) -> Metrics | None:
        if self.result is None or self.split is None:
            return None
        return (self.result.baselines.get(name) or {}).get(self.split)


@dataclass(frozen=True)
class Spread:
    """One score of several runs, with its mean and deviation."""

    values: tuple[float, ...]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        """The sample deviation, which one value does not have."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Pool:
    """One setting's scores on one split. `empty` and `manual` are those baselines' means of the first score."""

    setting: dict[str, str]
    split: str | None
    # The first two scores, by name. There are none while no job has finished.
    scores: dict[str, Spread]
    empty: float | None
    manual: float | None
    failed: int
    unfinished: int

    @property
    def count(self) -> int:
        return len(self.headline.values)

    @property
    def headline(self) -> Spread:
        return next(iter(self.scores.values()), Spread(()))


def read_outcome(sweep_path: Path, job: Job) -> Outcome:
    if job.error is not None:
        return Outcome(job, None, job.error)
    folder = RunFolder(sweep_path / job.folder)
    try:
        return Outcome(job, folder.result() if folder.result_file.exists() else None, None)
    except (UserError, OSError) as error:
        return Outcome(job, None, str(error))


def by_setting(outcomes: Sequence[Outcome]) -> dict[Setting, list[Outcome]]:
    """In the jobs' order."""
    repeats, groups = _repeat_keys([outcome.job for outcome in outcomes]), dict[Setting, list[Outcome]]()
    for outcome in outcomes:
        setting = tuple(item for item in outcome.job.overrides.items() if _bare(item[0]) not in repeats)
        groups.setdefault(setting, []).append(outcome)
    return groups


def pool_outcomes(outcomes: Sequence[Outcome]) -> list[Pool]:
    """One pool a setting, in the jobs' order; two where some of its jobs report test and others dev."""
    pools = []
    for setting, group in by_setting(outcomes).items():
        splits: list[str | None] = [s for s in ("test", "dev") if any(o.split == s for o in group)]
        # A job without scores belongs to no split, and is counted once, in the first pool.
        unscored = [outcome for outcome in group if outcome.split is None]
        for position, split in enumerate(splits or [None]):
            scored = [outcome for outcome in group if split and outcome.split == split]
            pools.append(_pool(dict(setting), split, scored, [] if position else unscored))
    return pools


def _pool(setting: dict[str, str], split: str | None, scored: list[Outcome], unscored: list[Outcome]) -> Pool:
    metrics = [outcome.metrics for outcome in scored if outcome.metrics]
    names = list(metrics[0].scores)[:2] if metrics else []
    failed = sum(outcome.error is not None for outcome in unscored)
    return Pool(
        setting=setting,
        split=split,
        scores={name: Spread(tuple(each.scores[name] for each in metrics)) for name in names},
        empty=_mean_baseline(scored, "empty"),
        manual=_mean_baseline(scored, "manual"),
        failed=failed,
        unfinished=sum(not outcome.finished for outcome in unscored) - failed,
    )


def _mean_baseline(scored: list[Outcome], name: str) -> float | None:
    found = tuple(metrics.scores[metrics.headline] for outcome in scored if (metrics := outcome.baseline(name)))
    # A mean over only some of the jobs could not be compared with the learned prompts' mean.
    return Spread(found).mean if len(found) == len(scored) else None


def _repeat_keys(jobs: Sequence[Job]) -> tuple[str, ...]:
    """Sibling folders, such as sst-2/16-100 and sst-2/16-13, are taken to be splits of one data set."""
    folders = [value for job in jobs for key, value in job.overrides.items() if _bare(key) == "data.dir"]
    parents = {Path(os.path.normpath(folder.strip("'\""))).parent for folder in folders}
    return (*_REPEATS, "data.dir") if len(parents) == 1 else _REPEATS


def _bare(key: str) -> str:
    """`++seed=1` sets the same key as `seed=1`."""
    return key.lstrip("+")
