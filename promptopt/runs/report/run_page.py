"""What a run's page shows, gathered from its folder."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from promptopt.errors import UserError
from promptopt.runs.folder import RunFolder
from promptopt.runs.records import Manifest, Result, StepLog
from promptopt.runs.report.changes import Changes, changes
from promptopt.runs.report.charts import Curves, curves
from promptopt.runs.report.comparison import Comparison, comparisons
from promptopt.runs.report.verdict import Verdict, verdict
from promptopt.runs.summary import has_head, judge_lines, why_stopped

Part = TypeVar("Part")

_KEY_SETTINGS = {
    "recipe": {"name", "reason"},
    "task": {"name", "calibrate", "verbalizer", "effort", "target", "reward"},
    "data": {
        "dir",
        "train",
        "dev",
        "test",
        "unlabelled",
        "teacher",
        "hub",
        "root",
        "split",
        "shots",
        "seed",
        "max_test",
    },
    "task_lm": {"name", "url", "max_length", "precision"},
    "policy_lm": {"name", "context", "adaptor"},
    "proposer": {"name", "url"},
    "prompt": {"style", "shots", "length", "mode", "tokens", "fluent", "init", "banned", "required"},
    "learner": {"name", "lr", "schedule"},
    "search": {"prompts", "examples", "propose", "layouts", "race"},
    "budget": {"queries", "minutes", "steps", "patience", "tokens"},
}


@dataclass(frozen=True)
class Section:
    """The part of a page that the run's kind of task adds: a Jinja template, and what that shows."""

    template: Path
    content: object


# From a run's folder and its label words.
SectionReader = Callable[[RunFolder, Mapping[str, Sequence[str]]], Section | None]


@dataclass(frozen=True)
class RunPage:
    """All that run.html shows."""

    name: str
    manifest: Manifest
    # None while the run is going, or after it was killed.
    result: Result | None
    last_step: StepLog | None
    prompt: str | None
    stop_reason: str
    # Text and slots by turns.
    template: list[str]
    words: dict[str, list[str]]
    calibrated: bool
    has_head: bool
    warnings: list[str]
    comparisons: list[Comparison]
    verdict: Verdict | None
    reward: Curves | None
    entropy: Curves | None
    changes: Changes | None
    section: Section | None
    judges: list[str]
    settings: dict[str, str]


def run_page(folder: RunFolder, section: SectionReader) -> RunPage:
    manifest = folder.manifest()
    result = folder.result() if folder.result_file.is_file() else None
    warnings = [*manifest.warnings, *(result.warnings if result else [])]

    def optional(read: Callable[[], Part]) -> Part | None:
        """A damaged file costs only its own part of the page."""
        try:
            return read()
        except (UserError, OSError) as error:
            warnings.append(str(error))
            return None

    evaluated = result is not None and result.reported_split is not None
    export = optional(folder.export) if folder.export_file.is_file() else None
    steps = optional(folder.steps) or []
    warnings += (optional(lambda: folder.lost_steps(result.steps)) or []) if result else []
    words = export.words if export else {label: [] for label in manifest.labels}
    # A run that was extended and then interrupted still holds its earlier prompt's predictions.
    own_section = optional(lambda: section(folder, words)) if evaluated else None
    own_changes = optional(lambda: changes(folder, result)) if result and evaluated else None
    template = export.source_template if export else manifest.settings.task.template
    queries = [step.queries for step in steps]
    rewards = {"mean": [step.reward for step in steps], "best": [step.best_reward for step in steps]}
    name, compared = folder.path.resolve().name, comparisons(result) if result else []
    return RunPage(
        name=name,
        manifest=manifest,
        result=result,
        last_step=steps[-1] if steps else None,
        prompt=result.prompt if result else steps[-1].best_prompt if steps else None,
        stop_reason=why_stopped(result) if result else "not finished",
        template=re.split(r"(\{[^{}]+\})", template) if template else [],
        words=words,
        calibrated=bool(export and export.offsets),
        has_head=bool(result and has_head(result)),
        warnings=list(dict.fromkeys(warnings)),
        comparisons=compared,
        verdict=verdict(result, manifest, compared[0], _as_typed(folder.path)) if result and compared else None,
        reward=curves(queries, rewards) if steps else None,
        entropy=curves(queries, {"entropy": [step.entropy for step in steps]}) if steps else None,
        changes=own_changes,
        section=own_section,
        judges=[*judge_lines(result.judges), *result.notes] if result else [],
        settings=key_settings(manifest.settings.model_dump(exclude_none=True)),
    )


def key_settings(settings: Mapping[str, object], every: bool = False) -> dict[str, str]:
    shown: dict[str, object] = {}
    for name, section in settings.items():
        if isinstance(section, dict):
            keys = _KEY_SETTINGS.get(name, set())
            shown |= {f"{name}.{key}": value for key, value in section.items() if every or key in keys}
        else:
            shown[name] = section
    return {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in shown.items()}


def _as_typed(path: Path) -> str:
    """A page may be passed on, so it shows no absolute path."""
    return "RUN" if path.is_absolute() else str(path)
