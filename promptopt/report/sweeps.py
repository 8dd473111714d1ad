"""A sweep's jobs, grouped over seeds and splits: its table, its CSV files, its learning curves and its page."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from promptopt.errors import UserError
from promptopt.report.charts import banded, score_axis
from promptopt.report.tables import ScoreRow, outcome_rows, points
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import LABEL_SCORES, MISSING, aligned, counted, csv_line, score_name, score_text, visible
from promptopt.runs.intervals import lead_interval
from promptopt.runs.records import Interval, StepLog
from promptopt.runs.sweep import JobOutcome, assignments, job_name, read_outcome, read_sweep

COUNTS = ("runs", "failed", "unfinished")
BASELINES = ("empty", "manual")
SERIES = ("reward", "best_reward")
CURVE_COLUMNS = ("queries", "runs", *(f"{name}_{part}" for name in SERIES for part in ("mean", "low", "high")))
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
    outcomes: list[JobOutcome]
    # This is the paired lead over `learner=random`, with the number of pairs.
    lead: Interval | None
    pairs: int

    @property
    def name(self) -> str:
        return assignments(self.setting) or "all jobs"

    @property
    def names(self) -> tuple[str, ...]:
        """A sweep shows the first two scores."""
        return next((tuple(row.metrics.scores)[:2] for row in self._rows("learned")), ())

    @property
    def counts(self) -> dict[str, int]:
        failed = sum(each.error is not None for each in self.outcomes)
        unfinished = sum(not each.finished for each in self.outcomes) - failed
        return dict(zip(COUNTS, (len(self._rows("learned")), failed, unfinished), strict=True))

    def scores(self, name: str) -> list[float]:
        return [row.metrics.scores[name] for row in self._rows("learned")]

    def mean(self, name: str) -> float | None:
        return statistics.fmean(scores) if (scores := self.scores(name)) else None

    def deviation(self, name: str) -> float | None:
        return statistics.stdev(scores) if len(scores := self.scores(name)) > 1 else None

    def baseline(self, key: str) -> float | None:
        """A mean over only some of the jobs could not be compared with that of the learned prompts."""
        scores = [row.score for row in self._rows(key)]
        return statistics.fmean(scores) if scores and len(scores) == self.counts["runs"] else None

    def cell(self, name: str, like: float) -> str:
        given = [each for each in (self.mean(name), self.deviation(name)) if each is not None]
        return " ± ".join(score_text(name, each, like) for each in given) or MISSING

    def _rows(self, key: str) -> list[ScoreRow]:
        return [row for each in self.outcomes if (row := _reported(each).get(key))]


def read_groups(path: Path) -> list[Group]:
    """Each setting has one group, or two where some of its jobs report test and others dev."""
    outcomes = [read_outcome(path, job) for job in read_sweep(path).jobs]
    repeats = _repeat_keys(outcomes)
    settings = defaultdict(list)
    for each in outcomes:
        settings[tuple(item for item in each.job.overrides.items() if item[0].lstrip("+") not in repeats)].append(each)
    controls = {_beside_learner(each): each for each in outcomes if _is_control(each) and _split(each)}
    groups = []
    for setting, own in settings.items():
        splits: list[str | None] = [split for split in ("test", "dev") if split in map(_split, own)] or [None]
        for split in splits:
            # A job without scores belongs to no split, and is counted once, in the first group.
            members = [each for each in own if (_split(each) or splits[0]) == split]
            groups.append(Group(dict(setting), split, members, *_lead_over_random(members, controls)))
    return groups


def _reported(outcome: JobOutcome) -> dict[str, ScoreRow]:
    return (
        {row.key: row for row in outcome_rows(outcome.finished) if row.split == _split(outcome)}
        if outcome.finished
        else {}
    )


def _split(outcome: JobOutcome) -> str | None:
    return outcome.finished.reported_split if outcome.finished else None


def _repeat_keys(outcomes: Sequence[JobOutcome]) -> list[str]:
    """Jobs that differ only in these keys repeat one experiment. Sibling data folders count as splits of one set."""
    folders = [value for each in outcomes for key, value in each.job.overrides.items() if key.lstrip("+") == "data.dir"]
    parents = {Path(os.path.normpath(folder.strip("'\""))).parent for folder in folders}
    return ["seed", "data.seed", "data.split"] + (["data.dir"] if len(parents) == 1 else [])


def _lead_over_random(
    outcomes: Sequence[JobOutcome], controls: Mapping[str, JobOutcome]
) -> tuple[Interval | None, int]:
    """A job is paired with the control that differs from it only in the learner."""
    gaps = []
    for each in outcomes:
        if _split(each) and not _is_control(each) and (control := controls.get(_beside_learner(each))):
            # Beside a head, the learner decides only the score of the learned prompt alone.
            ours, theirs = (rows.get("plain", rows["learned"]) for rows in map(_reported, (each, control)))
            gaps.append(ours.score - theirs.score)
    if len(gaps) > 1:
        return lead_interval(np.array(gaps), ours.metrics.headline), len(gaps)
    return Interval(mean=gaps[0], low=gaps[0], high=gaps[0]) if gaps else None, len(gaps)


def _is_control(outcome: JobOutcome) -> bool:
    overrides = outcome.job.overrides.items()
    return any(key.lstrip("+") in ("learner", "learner.name") and value == "random" for key, value in overrides)


def _beside_learner(outcome: JobOutcome) -> str:
    return assignments({key: value for key, value in outcome.job.overrides.items() if _section(key) != "learner"})


def _section(key: str) -> str:
    return key.lstrip("+").split(".")[0]


def _by_scores(groups: Sequence[Group]) -> dict[tuple[str, ...], list[Group]]:
    """Groups with the same scores share a table. Those without scores join the first."""
    first = next((group.names for group in groups if group.names), LABEL_SCORES)
    tables = defaultdict(list)
    for group in groups:
        tables[group.names or first].append(group)
    return tables


def _largest(groups: Iterable[Group]) -> float:
    """All the numbers of a table take their decimals from this one."""
    return max((abs(group.mean(group.names[0]) or 0) for group in groups if group.names), default=0.0)


def sweep_table(path: Path) -> str:
    groups = read_groups(path)
    parts = []
    for names, own in (tables := _by_scores(groups)).items():
        like = _largest(own)
        rows = [["setting", "split", *map(score_name, names), *BASELINES, *COUNTS]]
        for group in own:
            scores = [group.cell(name, like) for name in names]
            scores += [score_text(names[0], group.baseline(key), like) for key in BASELINES]
            rows.append([group.name, group.split or MISSING, *scores, *map(str, group.counts.values())])
        parts.append(aligned(rows, left=range(2 + len(names))))
    if list(tables) == [LABEL_SCORES]:
        parts.append("Per cent, mean ± sample deviation. empty and manual are those prompts' mean accuracies.")
    else:
        parts.append("Mean ± sample deviation. empty and manual are those prompts' means of the first score.")
    leads = [
        f"{group.name} against learner=random, in {counted(group.pairs, 'pair')} of runs: "
        f"{points(group.lead, group.names[0])} in {score_name(group.names[0])}"
        for group in groups
        if group.lead
    ]
    failures = []
    for each in (each for group in groups for each in group.outcomes):
        if each.error is not None:
            failures.append(f"Job {job_name(each.job)} failed: {' '.join(each.error.split())}")
        elif each.result and each.result.needed_queries:
            failures.append(
                f"Job {job_name(each.job)} took only {counted(each.result.steps, 'learning step')}, so its scores say "
                f"nothing of its learner. It needs about budget.queries={each.result.needed_queries}."
            )
    return "\n\n".join(filter(None, [*parts, "\n".join(leads), "\n".join(failures)]))


def sweep_csv(groups: Sequence[Group]) -> str:
    """Each group is a row, with its scores as they are stored."""
    rows = []
    for names, own in _by_scores(groups).items():
        for group in own:
            row: dict[str, object] = {"split": group.split, **group.counts}
            for name in names:
                row |= {f"{name}_mean": group.mean(name), f"{name}_sd": group.deviation(name)}
            row |= {f"{key}_{names[0]}": group.baseline(key) for key in BASELINES}
            if lead := group.lead:
                ends = (lead.low, lead.high) if group.pairs > 1 else (None, None)
                row |= zip(("lead_over_random", "lead_low", "lead_high"), (lead.mean, *ends), strict=True)
            rows.append((group.setting, row))
    return _csv(rows, ["split", *COUNTS])


def _csv(rows: Sequence[tuple[Mapping[str, str], Mapping[str, object]]], first: Sequence[str]) -> str:
    """The swept keys are followed by the columns `first`, and then by any others."""
    keys = list(dict.fromkeys(key for setting, _ in rows for key in setting))
    columns = list(dict.fromkeys([*first, *(column for _, row in rows for column in row)]))
    lines = [csv_line([*map(visible, keys), *columns])]
    for setting, row in rows:
        numbers = [round(cell, 6) if isinstance(cell, float) else cell for cell in map(row.get, columns)]
        lines.append(csv_line([*(visible(setting.get(key, "")) for key in keys), *numbers]))
    return "".join(lines)


@dataclass(frozen=True)
class LearningCurve:
    """One group's runs, at the same numbers of queries."""

    setting: dict[str, str]
    runs: int
    queries: list[int]
    # For each of SERIES, this holds the mean, the lowest and the highest of the runs.
    bands: dict[str, list[list[float]]]


def learning_curves(path: Path, groups: Sequence[Group]) -> list[LearningCurve]:
    curves = []
    for group in groups:
        logs = []
        for outcome in group.outcomes:
            with suppress(UserError, OSError):
                logs.append(RunFolder(path / outcome.job.folder).steps())
        if logs := [log for log in logs if len(log) > 1]:
            first = min(log[0].queries for log in logs)
            last = max(log[-1].queries for log in logs)
            queries = np.unique(np.linspace(first, last, min(CURVE_POINTS, max(map(len, logs)))).round().astype(int))
            series = {name: np.array([_at(queries, log, name) for log in logs]) for name in SERIES}
            bands = {name: np.stack([x.mean(0), x.min(0), x.max(0)]).tolist() for name, x in series.items()}
            curves.append(LearningCurve(group.setting, len(logs), queries.tolist(), bands))
    return curves


def _at(queries: np.ndarray, log: Sequence[StepLog], name: str) -> np.ndarray:
    """Each step has rows of its own, so the steps nearest to a point are averaged. A run that ends keeps its value."""
    values = np.array([getattr(step, name) for step in log])
    nearest = np.array([np.abs(step.queries - queries).argmin() for step in log])
    places = np.unique(nearest)
    return np.asarray(np.interp(queries, queries[places], [values[nearest == place].mean() for place in places]))


def curves_csv(curves: Sequence[LearningCurve]) -> str:
    rows = [
        (curve.setting, dict(zip(CURVE_COLUMNS, (queries, curve.runs, *numbers), strict=True)))
        for curve in curves
        for queries, *numbers in zip(
            curve.queries, *(line for name in SERIES for line in curve.bands[name]), strict=True
        )
    ]
    return _csv(rows, CURVE_COLUMNS)


def sweep_page(path: Path, groups: Sequence[Group], curves: Sequence[LearningCurve]) -> dict[str, object]:
    """These are the variables of sweep.html and curves.svg."""
    tables = []
    for names, own in _by_scores(groups).items():
        drawn = [score for group in own for score in (*group.scores(names[0]), *map(group.baseline, BASELINES))]
        tables.append((names, own, score_axis(names[0], (x for x in drawn if x is not None)), _largest(own)))
    alike = defaultdict(list)
    for curve in curves:
        shared = {key: value for key, value in curve.setting.items() if _section(key) in REWARD_KEYS}
        name = assignments({key: value for key, value in curve.setting.items() if key not in shared}) or "all jobs"
        alike[assignments(shared)].append((name, curve))
    learning = []
    for title, named in alike.items():
        for start in range(0, len(named), COLOURS):
            lines = {f"line-{index}": each for index, each in enumerate(named[start : start + COLOURS])}
            charts = {
                name: banded({key: [x.queries, *x.bands[name]] for key, (_, x) in lines.items()}) for name in SERIES
            }
            learning.append((title, {key: name for key, (name, _) in lines.items()}, charts))
    sweep = read_sweep(path)
    return {
        "name": path.resolve().name,
        "overrides": sweep.overrides,
        "outcomes": [read_outcome(path, job) for job in sweep.jobs],
        "groups": groups,
        "tables": tables,
        "learning": learning,
    }
