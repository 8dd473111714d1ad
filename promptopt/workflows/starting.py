"""Starting a run in its folder, and taking it up again to finish it, extend its budget or rebuild a damaged result."""

import logging
import platform
import time
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from promptopt import user_code
from promptopt.config.compose import amend
from promptopt.config.overrides import DATA_PATHS, TASK_MODELS, Overrides
from promptopt.data.examples import Splits, fingerprint
from promptopt.data.loading import Loaded
from promptopt.data.sameness import text_key
from promptopt.errors import UserError
from promptopt.heads.pseudo_labels import PseudoLabels
from promptopt.models import opening
from promptopt.models.checks import absolute_name, check_same_model
from promptopt.pretrained import hub_revision
from promptopt.runs.checkpoints import load_checkpoint
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Manifest, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.budget import Budget
from promptopt.search.sampling import capped
from promptopt.settings import BudgetSettings, Settings
from promptopt.tasks import open_task
from promptopt.tasks.task import Task
from promptopt.train import train
from promptopt.workflows.checks import check_run
from promptopt.workflows.plan import estimate
from promptopt.workflows.splits import by_split, store_splits, stored_splits, teacher_of

log = logging.getLogger(__name__)

PACKAGES = ("promptopt", "torch", "transformers", "tokenizers", "datasets", "hydra-core", "numpy")
RESUMABLE = (
    *("budget", "cache", "tracker", "device", "workers"),
    *("proposer.url", "proposer.name", "proposer.extra", "run.checkpoint_seconds"),
    *("task_lm.batch_tokens", "task_lm.prefix_cache_mb", "task_lm.url", "task_lm.max_length"),
    *("task_lm.concurrency", "task_lm.timeout", "task_lm.retries", "task_lm.extra"),
)


def start(
    settings: Settings,
    loaded: Loaded,
    show_progress: bool = True,
    started: float | None = None,
    parent: RunFolder | None = None,
) -> RunFolder:
    """`started` is when the user began to wait, by `time.monotonic`. `parent` is the run that this one updates."""
    started = started or time.monotonic()
    path = Path(settings.run.dir).expanduser() if settings.run.dir else fresh_path(settings.task.name)
    settings = probed(_with_absolute_paths(settings))
    if settings.recipe and not parent:
        log.info("Recipe: %s, because %s.", settings.recipe.name, settings.recipe.reason)
    whole = by_split(loaded.splits)
    splits = replace(loaded.splits, test=capped(loaded.splits.test, settings.data.max_test, settings.data.seed))
    task = new_task(settings, splits, parent.manifest().revisions if parent else {}, show_progress)
    if task.lm and task.lm.can.count_tokens:
        log.info(estimate(task))
    if len(splits.test) < len(whole["test"]):
        task.warnings.append(
            f"Test scores are on a sample of {len(splits.test):,} of the {len(whole['test']):,} rows "
            "(data.max_test). `promptopt eval` takes them all."
        )
    for warning in task.warnings:
        log.warning(warning)
    manifest = Manifest(
        settings=task.settings,
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        revisions=_revisions(task),
        labels=list(splits.labels),
        columns=loaded.columns,
        label_column=loaded.label_column,
        data_hashes={name: fingerprint(examples) for name, examples in whole.items()},
        data_rows={name: len(examples) for name, examples in whole.items()},
        warnings=loaded.warnings + task.warnings,
    )
    folder = RunFolder(path)
    with locked(path):
        check_unused(path)
        _remove_first_files(folder)
        store_splits(folder, splits)
        _keep_teacher(folder, settings, splits)
        if parent:
            _inherit(folder, parent, splits)
        # This file makes the folder a run, so all that a resumed run needs is written before it.
        write_atomically(folder.manifest_file, to_json(manifest))
        log.info("Saving the run in %s", path)
        try:
            train(task, folder, None, started)
        except UserError:
            # Leave the folder free for the corrected command.
            if not folder.has_progress:
                _remove_first_files(folder)
            raise
    return folder


def resume(folder: RunFolder, overrides: Overrides, show_progress: bool = True, started: float | None = None) -> None:
    """Finish a run or, with a new budget, go on from before its selection. A refusal changes no result."""
    started = started or time.monotonic()
    folder.manifest()
    with locked(folder.path):
        manifest = folder.manifest()
        settings = settings_to_resume(folder, overrides)
        if settings is None:
            result = folder.result()
            how = "To go on, raise its budget, as in budget.queries=24000."
            exhausted = result.stop_reason == "exhausted" or manifest.settings.task.kind == "multilabel"
            log.info("%s has already finished. %s", folder.path, "It has nothing new to try." if exhausted else how)
            for warning in folder.lost_steps(result.steps):
                log.warning(warning)
            return
        splits = stored_splits(folder)
        task = open_task(pinned(settings, manifest.revisions), splits, manifest.revisions, show_progress)
        check_run(task)
        settings = settings.model_copy(update={"budget": task.settings.budget})
        for key, revision in _revisions(task).items():
            if revision != manifest.revisions.get(key):
                raise UserError(f"The files of the run's {key} have changed since it began. Put them back.")
        saved = load_checkpoint(folder.checkpoints)
        for file in folder.damaged_outcomes():
            log.warning("%s is damaged or missing, and is made again from the checkpoint.", file)
        ended = folder.result_file.is_file() and folder.result_file not in folder.damaged_outcomes()
        spent = max([step.seconds for step in folder.steps()] + [folder.result().seconds if ended else 0.0])
        _keep_teacher(folder, settings, splits)
        folder.reopen()
        write_atomically(folder.manifest_file, to_json(manifest.model_copy(update={"settings": settings})))
        train(task, folder, saved, started, spent)


def settings_to_resume(folder: RunFolder, overrides: Overrides) -> Settings | None:
    """Return None if there is nothing left to do. This only reads."""
    check_resumable(overrides)
    manifest = folder.manifest()
    result = None if folder.damaged_outcomes() else folder.finished_result()
    settings = amend(manifest.settings, overrides)
    check_same_model(manifest.settings.task_lm, settings.task_lm)
    if result and (settings.budget == manifest.settings.budget or result.stop_reason == "exhausted"):
        return None
    if result:
        _check_extends(manifest.settings.budget, settings.budget, len(manifest.labels), result)
    return settings


def check_resumable(overrides: Overrides) -> None:
    if fixed := [key for key in overrides if not any(f"{key}.".startswith(f"{each}.") for each in RESUMABLE)]:
        raise UserError(f"{fixed[0]} cannot change in a run that has begun. These can: {', '.join(RESUMABLE)}.")


def new_task(settings: Settings, splits: Splits, pins: Mapping[str, str] = {}, show_progress: bool = False) -> Task:
    """Return the task of a run that has passed every check. No weights have loaded yet."""
    tested = capped(splits.test, settings.data.max_test, settings.data.seed)
    task = open_task(settings, replace(splits, test=tested), pins, show_progress)
    check_run(task)
    return task


def probed(settings: Settings) -> Settings:
    """Return the settings with an endpoint's mode decided."""
    generates = settings.task.generates or settings.prompt.is_instruction
    return settings.model_copy(update={"task_lm": opening.probed(settings.task_lm, not generates)})


def pinned(settings: Settings, revisions: Mapping[str, str]) -> Settings:
    """Return the settings with the models at the revisions that a run used."""
    for key in revisions.keys() & {"task_lm", "policy_lm"}:
        settings = settings.having(key, revision=hub_revision(revisions[key]))
    return settings


def _revisions(task: Task) -> dict[str, str]:
    return task.revisions | {"policy_lm": task.shortlist.source.revision}


def _check_extends(old: BudgetSettings, new: BudgetSettings, classes: int, result: Result) -> None:
    budget = Budget(new, classes)
    if (
        budget.max_queries < result.queries
        or budget.deadline.limit < result.seconds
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


def _keep_teacher(folder: RunFolder, settings: Settings, splits: Splits) -> None:
    """The student keeps a copy of its teacher's export, so that it can finish wherever the teacher's run has gone."""
    if settings.data.teacher and not folder.teacher_export_file.is_file():
        write_atomically(folder.teacher_export_file, to_json(teacher_of(settings, splits).with_scope(None)))


def _inherit(folder: RunFolder, parent: RunFolder, splits: Splits) -> None:
    """Copy the parent's predictions, its export, and its teacher's labels for the rows that are still unlabelled."""
    if parent.predictions_file.is_file():
        write_atomically(folder.parent_predictions_file, parent.predictions_file.read_bytes())
    # The parent's readers, label words and pool know nothing of a new class.
    if list(splits.labels) != parent.manifest().labels:
        return
    write_atomically(folder.parent_export_file, to_json(parent.export().with_scope(None)))
    if parent.pool_file.is_file() and (pool := PseudoLabels.load(parent.pool_file)).from_teacher:
        unlabelled = set(map(text_key, splits.unlabelled))
        if kept := [index for index, row in enumerate(pool.rows) if text_key(row) in unlabelled]:
            rest = replace(pool, rows=[pool.rows[index] for index in kept], probabilities=pool.probabilities[kept])
            rest.save(folder.pool_file)


def _remove_first_files(folder: RunFolder) -> None:
    """The order leaves a run that can resume, or a folder that counts as unused, whenever the process is killed."""
    for file in (folder.steps_file, folder.manifest_file, *reversed(folder.first_files)):
        file.unlink(missing_ok=True)


def _with_absolute_paths(settings: Settings) -> Settings:
    """With these, the run can be resumed and evaluated from any folder."""
    content = settings.model_dump()
    content["task_lm"]["name"] = absolute_name(settings.task_lm)
    content["task"]["reward"] = settings.task.reward and user_code.absolute(settings.task.reward)
    content["learner"]["name"] = user_code.absolute(settings.learner.name)
    for key in (*DATA_PATHS, *TASK_MODELS, "data.hub", "policy_lm.name"):
        section, name = key.split(".")
        value = content[section][name]
        content[section][name] = list(map(_absolute, value)) if isinstance(value, list) else value and _absolute(value)
    if isinstance(readers := settings.task.readers, list):
        content["task"]["readers"] = list(map(_absolute, readers))
    if folder := settings.cache.dir:
        content["cache"]["dir"] = str(Path(folder).expanduser().absolute())
    return Settings.model_validate(content)


def _absolute(name: str) -> str:
    """Anything but a path that exists may be a name on the hub."""
    return str(path.absolute()) if (path := Path(name).expanduser()).exists() else name
