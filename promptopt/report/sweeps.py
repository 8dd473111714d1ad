"""A sweep's jobs, grouped over seeds and splits: its table, its CSV files and its learning curves."""

import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from promptopt.data.examples import counted
from promptopt.errors import UserError
from promptopt.report.charts import Curves, curves
from promptopt.report.tables import points
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import MISSING, aligned, assignments, csv_line, score_name, score_text, visible
from promptopt.runs.intervals import lead_interval
from promptopt.runs.records import Interval, Job, StepLog

COUNTS = ("runs", "failed", "unfinished")
BASELINES = ("empty", "manual")
SERIES = ("reward", "best_reward")
BAND: dict[str, Any] = {"mean": np.mean, "low": np.min, "high": np.max}
CURVE_POINTS = 16
# Settings that differ in these have rewards that cannot be compared, and so get charts of their own.
REWARD_KEYS = ("task", "task_lm", "data", "config")
# The stylesheets have this many colours for lines.
COLOURS = 8


@dataclass(frozen=True)
class Group:
    """The jobs of one setting that report the same split. The split is None while none of them has a score."""

    setting: dict[str, str]
    split: str | None
    jobs: list[Job]
    # These are the leads of its jobs over those of `learner=random`.
    gaps: list[float]

    @property
    def name(self) -> str:
        return assignments(self.setting) or "all jobs"

    @property
    def scores(self) -> dict[str, list[float]]:
        """A sweep shows the first two scores of each job."""
        found = [job.scored["learned"].scores for job in self.jobs if job.scored]
        return {name: [each[name] for each in found] for name in list(found[0])[:2]} if found else {}

    @property
    def headline(self) -> str:
        return next(iter(self.scores), "")

    @property
    def drawn(self) -> list[float]:
        """Its part of a chart shows these scores."""
        return [each.score for job in self.jobs for key, each in job.scored.items() if key in ("learned", *BASELINES)]

    @property
    def lead(self) -> Interval | None:
        return lead_interval(np.array(self.gaps), self.headline) if self.gaps else None

    @property
    def figures(self) -> dict[str, Any]:
        """These are the columns of its row in the CSV file, which the tables show too."""
        scored = [job.scored for job in self.jobs if job.scored]
        failed = sum(job.error is not None for job in self.jobs)
        unfinished = sum(not job.finished for job in self.jobs) - failed
        found: dict[str, Any] = {"split": self.split, "runs": len(scored), "failed": failed, "unfinished": unfinished}
        for name, values in self.scores.items():
            found[f"{name}_mean"] = statistics.fmean(values)
            found[f"{name}_sd"] = statistics.stdev(values) if len(values) > 1 else None
        for key in BASELINES if scored else ():
            # A mean over only some of the jobs could not be compared with that of the learned prompts.
            values = [each[key].score for each in scored if key in each]
            found[f"{key}_{self.headline}"] = statistics.fmean(values) if len(values) == len(scored) else None
        if lead := self.lead:
            found["lead_over_random"] = lead.mean
            found |= {"lead_low": lead.low, "lead_high": lead.high} if len(self.gaps) > 1 else {}
        return found

    def cells(self, names: Sequence[str]) -> list[str]:
        """Return its mean and deviation in each of these scores, and then the means of the baselines."""
        figures = self.figures
        like = figures.get(f"{self.headline}_mean")
        cells = [(name, [f"{name}_mean", f"{name}_sd"]) for name in names]
        cells += [(self.headline, [f"{key}_{self.headline}"]) for key in BASELINES]
        return [
            " ± ".join(score_text(name, figures[key], like) for key in keys if figures.get(key) is not None) or MISSING
            for name, keys in cells
        ]


def grouped(jobs: Sequence[Job]) -> list[Group]:
    """Each setting has one group, or two where some of its jobs report test and others dev."""
    # Jobs that differ only in these keys repeat one experiment. Sibling data folders count as splits of one set.
    repeats = ["seed", "data.seed", "data.split"]
    folders = [job.overrides["data.dir"].strip("'\"") for job in jobs if "data.dir" in job.overrides]
    if len({Path(os.path.normpath(folder)).parent for folder in folders}) == 1:
        repeats.append("data.dir")
    settings = defaultdict(list)
    for job in jobs:
        settings[tuple(item for item in job.overrides.items() if item[0].lstrip("+") not in repeats)].append(job)
    controls = {_beside_learner(job): job for job in jobs if _is_control(job) and job.scored}
    groups = []
    for setting, own in settings.items():
        splits: list[str | None] = [split for split in ("test", "dev") if split in map(_split, own)] or [None]
        for split in splits:
            # A job without scores belongs to no split, and is counted once, in the first group.
            members = [job for job in own if (_split(job) or splits[0]) == split]
            pairs = [(job, controls.get(_beside_learner(job))) for job in members if not _is_control(job)]
            gaps = [_prompts_score(job) - _prompts_score(control) for job, control in pairs if job.scored and control]
            groups.append(Group(dict(setting), split, members, gaps))
    return groups


def _split(job: Job) -> str | None:
    return job.result.reported_split if job.result else None


def _prompts_score(job: Job) -> float:
    """Beside a head, the learner decides only the score of the learned prompt alone."""
    return job.scored.get("plain", job.scored["learned"]).score


def _is_control(job: Job) -> bool:
    return "random" in (job.overrides.get("learner"), job.overrides.get("learner.name"))


def _beside_learner(job: Job) -> str:
    """A job is paired with the control that differs from it only in the learner."""
    return assignments({key: value for key, value in job.overrides.items() if key.split(".")[0] != "learner"})


def sweep_table(jobs: Sequence[Job]) -> str:
    groups = grouped(jobs)
    names = list(dict.fromkeys(name for group in groups for name in group.scores))
    rows = [["setting", "split", *map(score_name, names), *BASELINES, *COUNTS]]
    for group in groups:
        rows.append([group.name, group.split or MISSING, *group.cells(names), *(str(group.figures[x]) for x in COUNTS)])
    lines = [aligned(rows, left=range(2 + len(names))), ""]
    lines.append("Scores are the mean ± the standard deviation. The columns empty and manual are for those prompts.")
    lines += [
        f"{group.name} against learner=random, in {counted(len(group.gaps), 'pair')} of runs: "
        f"{points(group.lead, group.headline)} in {score_name(group.headline)}"
        for group in groups
        if group.gaps
    ]
    for job in jobs:
        if job.error is not None:
            lines.append(f"Job {job.name} failed: {' '.join(job.error.split())}")
        elif job.result and job.result.needed_queries:
            lines.append(
                f"Job {job.name} took only {counted(job.result.steps, 'learning step')}, so its scores say "
                f"nothing of its learner. It needs about budget.queries={job.result.needed_queries}."
            )
    return "\n".join(lines)


def sweep_csv(rows: Sequence[tuple[Group, Mapping[str, Any]]]) -> str:
    """Each row has the swept keys of its group, and then its own columns."""
    keys = list(dict.fromkeys(key for group, _ in rows for key in group.setting))
    columns = list(dict.fromkeys(column for _, row in rows for column in row))
    lines = [csv_line([*map(visible, keys), *columns])]
    for group, row in rows:
        numbers = [round(cell, 6) if isinstance(cell, float) else cell for cell in map(row.get, columns)]
        lines.append(csv_line([*(visible(group.setting.get(key, "")) for key in keys), *numbers]))
    return "".join(lines)


def learning_curve(path: Path, group: Group) -> list[dict[str, Any]]:
    """Return the mean, the lowest and the highest rewards of a group's runs, at some numbers of queries."""
    logs = []
    for job in group.jobs:
        with suppress(UserError, OSError):
            logs.append(RunFolder(path / job.folder).steps())
    if not (logs := [log for log in logs if len(log) > 1]):
        return []
    ends = min(log[0].queries for log in logs), max(log[-1].queries for log in logs)
    queries = np.unique(np.linspace(*ends, min(CURVE_POINTS, max(map(len, logs)))).round().astype(int))
    series = {name: np.array([_at(queries, log, name) for log in logs]) for name in SERIES}
    return [
        {"queries": int(count), "runs": len(logs)}
        | {f"{name}_{part}": float(BAND[part](series[name][:, at])) for name in SERIES for part in BAND}
        for at, count in enumerate(queries)
    ]


def _at(queries: np.ndarray, log: Sequence[StepLog], name: str) -> np.ndarray:
    """Each step has rows of its own, so the steps nearest to a point are averaged. A run that ends keeps its value."""
    values = np.array([getattr(step, name) for step in log])
    nearest = np.array([np.abs(step.queries - queries).argmin() for step in log])
    places = np.unique(nearest)
    return np.asarray(np.interp(queries, queries[places], [values[nearest == place].mean() for place in places]))


def learning_charts(learning: Sequence[tuple[Group, list[dict[str, Any]]]]) -> list[tuple[str, dict[str, Curves]]]:
    """Return a title, and a chart of each of the series, for each set of curves that can be compared."""
    alike = defaultdict(list)
    for group, curve in learning:
        shared = {key: value for key, value in group.setting.items() if key.split(".")[0] in REWARD_KEYS}
        name = assignments({key: value for key, value in group.setting.items() if key not in shared})
        alike[assignments(shared)].append((name or "all jobs", curve))

    def chart(named: Sequence[tuple[str, list[dict[str, Any]]]], series: str) -> Curves:
        columns = ["queries", *(f"{series}_{part}" for part in BAND)]
        return curves({name: [[point[column] for point in curve] for column in columns] for name, curve in named})

    return [
        (title, {series: chart(named[start : start + COLOURS], series) for series in SERIES})
        for title, named in alike.items()
        for start in range(0, len(named), COLOURS)
    ]
