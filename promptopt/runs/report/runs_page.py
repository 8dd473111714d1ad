"""What the page that compares runs shows: their scores, and each one's paired lead over the first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.intervals import lead_interval
from promptopt.runs.records import Answered, Interval, Manifest, Metrics, Result
from promptopt.runs.report.changes import Changes
from promptopt.runs.report.run_page import key_settings


@dataclass(frozen=True)
class Run:
    """One column of the comparison."""

    name: str
    manifest: Manifest
    result: Result
    # By the text and the wanted answer of each reported row.
    answers: dict[tuple[str, ...], Answered]

    @property
    def metrics(self) -> Metrics:
        return self.result.metrics[self.result.reported_split or "test"]


@dataclass(frozen=True)
class Pairing:
    """A run against the first, on the rows that both reported."""

    run: Run
    rows: int
    # What a row's score is, as a name in a result's metrics.
    score: str
    lead: Interval | None
    changes: Changes


@dataclass(frozen=True)
class RunsPage:
    """All that runs.html shows."""

    name: str
    runs: list[Run]
    scores: list[str]
    pairings: list[Pairing]
    # The settings in which the runs differ.
    settings: dict[str, list[str]]


def runs_page(folders: Sequence[RunFolder]) -> RunsPage:
    runs = list(map(_run, folders))
    if len(headlines := {run.metrics.headline for run in runs}) > 1:
        raise UserError(
            f"These runs have different kinds of score ({', '.join(sorted(headlines))}). Report each alone."
        )
    settings = [key_settings(run.manifest.settings.model_dump(exclude_none=True), every=True) for run in runs]
    values = {key: [each.get(key, "null") for each in settings] for own in settings for key in own}
    return RunsPage(
        name=" and ".join(run.name for run in runs),
        runs=runs,
        scores=list(dict.fromkeys(name for run in runs for name in run.metrics.scores)),
        pairings=[_pairing(runs[0], run) for run in runs[1:]],
        settings={
            key: each for key, each in values.items() if len(set(each)) > 1 and key not in ("run.dir", "recipe.reason")
        },
    )


def _run(folder: RunFolder) -> Run:
    if (result := folder.result()).reported_split is None:
        raise UserError(f"{folder.path} has no scores to compare. Resume it if it stopped, or train with data.test.")
    answers = {(*row.fields.values(), row.wanted): row for row in folder.answers(folder.predictions_file)}
    return Run(str(folder.path), folder.manifest(), result, answers)


def _pairing(first: Run, run: Run) -> Pairing:
    pairs = [(row, run.answers[key]) for key, row in first.answers.items() if key in run.answers]
    headline = first.metrics.headline
    score = headline if headline == "accuracy" or all(headline in row.scores for row, _ in pairs) else "accuracy"
    leads = [after.score(score) - before.score(score) for before, after in pairs]
    changes = Changes(first.name, run.name, [(a, b) for a, b in pairs if a.prediction != b.prediction])
    return Pairing(run, len(pairs), score, lead_interval(np.array(leads), score) if len(pairs) > 2 else None, changes)
