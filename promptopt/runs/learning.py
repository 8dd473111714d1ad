"""What a sweep shows of learning: each setting's curve against queries, and its paired lead over `learner=random`."""

import csv
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.formatting import spreadsheet_text, visible
from promptopt.runs.intervals import lead_interval
from promptopt.runs.pooling import Outcome, Setting, by_setting
from promptopt.runs.records import Interval, StepLog

POINTS = 16
SERIES = ("reward", "best_reward")
CSV_COLUMNS = ("queries", "runs", *(f"{name}_{part}" for name in SERIES for part in ("mean", "low", "high")))


@dataclass(frozen=True)
class Curve:
    """One setting's runs, at the same numbers of queries."""

    setting: Setting
    queries: np.ndarray
    # By the fields of a step's log: [runs, points].
    series: Mapping[str, np.ndarray]

    def band(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the lowest and the highest of the runs."""
        values = self.series[name]
        return values.mean(0), values.min(0), values.max(0)


@dataclass(frozen=True)
class Lead:
    """A setting against `learner=random`, paired by seed and split. One pair has no interval."""

    setting: Setting
    score: str
    pairs: int
    mean: float
    interval: Interval | None


def learning_curves(path: Path, outcomes: Sequence[Outcome]) -> list[Curve]:
    curves = []
    for setting, group in by_setting(outcomes).items():
        logs = []
        for outcome in group:
            with suppress(UserError, OSError):
                logs.append(RunFolder(path / outcome.job.folder).steps())
        if logs := [log for log in logs if len(log) > 1]:
            first, last = min(log[0].queries for log in logs), max(log[-1].queries for log in logs)
            queries = np.unique(np.linspace(first, last, min(POINTS, max(map(len, logs)))).round().astype(int))
            series = {name: np.array([_at(queries, log, name) for log in logs]) for name in SERIES}
            curves.append(Curve(setting, queries, series))
    return curves


def curves_csv(curves: Sequence[Curve]) -> str:
    keys, text = list(dict.fromkeys(key for curve in curves for key, _ in curve.setting)), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*(spreadsheet_text(visible(key)) for key in keys), *CSV_COLUMNS])
    for curve in curves:
        setting = [spreadsheet_text(visible(dict(curve.setting).get(key, ""))) for key in keys]
        numbers = np.stack([line for name in SERIES for line in curve.band(name)], 1).round(6)
        for queries, row in zip(curve.queries, numbers.tolist(), strict=True):
            writer.writerow([*setting, queries, len(curve.series["reward"]), *row])
    return text.getvalue()


def leads_over_random(outcomes: Sequence[Outcome]) -> list[Lead]:
    """A job is paired with the control that differs from it only in the learner."""
    scored = [outcome for outcome in outcomes if outcome.metrics]
    controls = {_beside_learner(outcome): outcome for outcome in scored if _is_control(outcome)}
    leads = []
    for setting, group in by_setting(scored).items():
        pairs = [(own, controls.get(_beside_learner(own))) for own in group if not _is_control(own)]
        found = [(_prompt_score(own), _prompt_score(control)) for own, control in pairs if control]
        if gaps := [ours - theirs for (_, ours), (_, theirs) in found]:
            spread = lead_interval(np.array(gaps), found[0][0][0]) if len(gaps) > 1 else None
            leads.append(Lead(setting, found[0][0][0], len(gaps), float(np.mean(gaps)), spread))
    return leads


def _at(queries: np.ndarray, log: Sequence[StepLog], name: str) -> np.ndarray:
    """Each step has rows of its own, so the steps nearest to a point are averaged. A run that ends keeps its value."""
    spent, values = np.array([step.queries for step in log]), np.array([getattr(step, name) for step in log])
    nearest = np.abs(spent[:, None] - queries).argmin(1)
    places = np.unique(nearest)
    return np.asarray(np.interp(queries, queries[places], [values[nearest == place].mean() for place in places]))


def _is_control(outcome: Outcome) -> bool:
    overrides = outcome.job.overrides.items()
    return any(key.lstrip("+") in ("learner", "learner.name") and value == "random" for key, value in overrides)


def _beside_learner(outcome: Outcome) -> Setting:
    return tuple(item for item in outcome.job.overrides.items() if item[0].lstrip("+").split(".")[0] != "learner")


def _prompt_score(outcome: Outcome) -> tuple[str, float]:
    """Beside a head, the learner decides only the score of the learned prompt alone."""
    metrics = outcome.baseline("plain") or outcome.metrics
    assert metrics is not None
    return metrics.headline, metrics.scores[metrics.headline]
