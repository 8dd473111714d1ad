"""Taking a run up again: to finish it, to extend its budget, or to rebuild a damaged result."""

import logging
import time

from promptopt.config.compose import amend
from promptopt.config.overrides import Overrides
from promptopt.errors import UserError
from promptopt.models.checks import check_same_model
from promptopt.runs.checkpoints import load_checkpoint
from promptopt.runs.folder import RunFolder, locked
from promptopt.runs.records import Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.budget import Budget
from promptopt.settings import BudgetSettings, Settings
from promptopt.workflows.planning import pinned, plan_run
from promptopt.workflows.stored_rows import stored_splits
from promptopt.workflows.teaching import keep_teacher
from promptopt.workflows.training import train

log = logging.getLogger(__name__)

RESUMABLE = (
    "budget",
    "cache",
    "tracker",
    "device",
    "workers",
    "proposer.url",
    "proposer.name",
    "proposer.extra",
    "run.checkpoint_seconds",
)
RESUMABLE_OF_TASK_LM = (
    "batch_tokens",
    "prefix_cache_mb",
    "url",
    "max_length",
    "concurrency",
    "timeout",
    "retries",
    "extra",
)


def resume(folder: RunFolder, overrides: Overrides, show_progress: bool = True, started: float | None = None) -> None:
    """Finish a run or, with a new budget, go on from before its selection. A refusal changes no result."""
    started = started or time.monotonic()
    folder.manifest()
    with locked(folder.path):
        manifest, settings = folder.manifest(), settings_to_resume(folder, overrides)
        if settings is None:
            result, how = folder.result(), "To go on, raise its budget, as in budget.queries=24000."
            exhausted = result.stop_reason == "exhausted"
            log.info("%s has already finished. %s", folder.path, "It has nothing new to try." if exhausted else how)
            for warning in folder.lost_steps(result.steps):
                log.warning(warning)
            return
        plan = plan_run(pinned(settings, manifest.revisions), stored_splits(folder), manifest.revisions)
        settings = settings.model_copy(update={"budget": plan.settings.budget})
        for key, revision in plan.revisions.items():
            if revision != manifest.revisions.get(key):
                raise UserError(f"The files of the run's {key} have changed since it began. Put them back.")
        saved = load_checkpoint(folder.checkpoints)
        for file in folder.damaged_outcomes():
            log.warning("%s is damaged or missing, and is made again from the checkpoint.", file)
        ended = folder.result_file.is_file() and folder.result_file not in folder.damaged_outcomes()
        spent = max([step.seconds for step in folder.steps()] + [folder.result().seconds if ended else 0.0])
        keep_teacher(folder, settings, plan.splits)
        folder.reopen()
        write_atomically(folder.manifest_file, to_json(manifest.model_copy(update={"settings": settings})))
        train(folder, plan, saved, show_progress, started, spent)


def settings_to_resume(folder: RunFolder, overrides: Overrides) -> Settings | None:
    """None if there is nothing left to do. This only reads."""
    check_resumable(overrides)
    manifest, result = folder.manifest(), None if folder.damaged_outcomes() else folder.finished_result()
    settings = amend(manifest.settings, overrides)
    check_same_model(manifest.settings.task_lm, settings.task_lm)
    if result and (settings.budget == manifest.settings.budget or result.stop_reason == "exhausted"):
        return None
    if result:
        _check_extends(manifest.settings.budget, settings.budget, len(manifest.labels), result)
    return settings


def check_resumable(overrides: Overrides) -> None:
    allowed = (*RESUMABLE, *(f"task_lm.{key}" for key in RESUMABLE_OF_TASK_LM))
    if fixed := [key for key in overrides if not any(f"{key}.".startswith(f"{each}.") for each in allowed)]:
        raise UserError(f"{fixed[0]} cannot change in a run that has begun. These can: {', '.join(allowed)}.")


def _check_extends(old: BudgetSettings, new: BudgetSettings, classes: int, result: Result) -> None:
    budget = Budget(new, classes)
    if (
        budget.max_queries < result.queries
        or budget.max_seconds < result.seconds
        or (new.steps is not None and new.steps < result.steps)
        or budget.max_tokens < (result.tokens or 0)
    ):
        raise UserError(
            f"The run has already used {result.queries:,} queries, {result.steps} steps and "
            f"{result.seconds / 60:.1f} minutes. A new budget counts those, so it must be larger."
        )
    key = result.stop_reason
    if getattr(new, key) == getattr(old, key):
        raise UserError(f"The run stopped at budget.{key}={getattr(old, key)}. Raise that too, or set it to null.")
