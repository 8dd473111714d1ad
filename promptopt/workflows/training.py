"""Starting a run, and training it in its folder."""

import logging
import platform
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

from promptopt import user_code
from promptopt.config.overrides import DATA_PATHS, TASK_MODELS
from promptopt.data.examples import fingerprint
from promptopt.data.loading import Loaded
from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals
from promptopt.models.checks import absolute_name
from promptopt.models.endpoint.drafter import open_drafter
from promptopt.models.interface import Usage
from promptopt.policy.backbone import Backbone
from promptopt.pretrained import pick_device
from promptopt.prompts.words import Wording
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Manifest
from promptopt.runs.storage import read_record, to_json, write_atomically
from promptopt.search.context import Context
from promptopt.search.pool import Pool
from promptopt.search.proposal import Proposer
from promptopt.search.training import Training
from promptopt.settings import Settings
from promptopt.workflows.estimating import estimate
from promptopt.workflows.inheriting import inherit, what_changed
from promptopt.workflows.planning import RunPlan, plan_new_run, probed
from promptopt.workflows.stored_rows import by_split, store_splits
from promptopt.workflows.teaching import beside_teacher, keep_teacher, taught_pool

log = logging.getLogger(__name__)

PACKAGES = ("promptopt", "torch", "transformers", "tokenizers", "datasets", "hydra-core", "numpy")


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
    warnings, whole = list(loaded.warnings), by_split(loaded.splits)
    plan = plan_new_run(settings, loaded.splits, parent.manifest().revisions if parent else {})
    settings, splits = plan.settings, plan.splits
    if plan.task.lm and plan.task.lm.can.count_tokens:
        log.info(estimate(plan))
    for warning in plan.task.doubts(splits):
        warnings.append(warning)
        log.warning(warning)
    if len(splits.test) < len(whole["test"]):
        warnings.append(
            f"Test scores are on a sample of {len(splits.test):,} of the {len(whole['test']):,} rows "
            "(data.max_test). `promptopt eval` takes them all."
        )
        log.warning(warnings[-1])
    manifest = Manifest(
        settings=settings,
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        revisions=plan.revisions,
        labels=list(splits.labels),
        columns=loaded.columns,
        label_column=loaded.label_column,
        data_hashes={name: fingerprint(examples) for name, examples in whole.items()},
        data_rows={name: len(examples) for name, examples in whole.items()},
        warnings=warnings,
    )
    folder = RunFolder(path)
    with locked(path):
        check_unused(path)
        _remove_first_files(folder)
        store_splits(folder, splits)
        keep_teacher(folder, settings, splits)
        if parent:
            inherit(folder, parent, splits)
        # This file makes the folder a run, so all that a resumed run needs is written before it.
        write_atomically(folder.manifest_file, to_json(manifest))
        log.info("Saving the run in %s", path)
        try:
            train(folder, plan, None, show_progress, started)
        except UserError:
            # Leave the folder free for the corrected command.
            if not folder.has_progress:
                _remove_first_files(folder)
            raise
    return folder


def train(
    folder: RunFolder, plan: RunPlan, saved: Checkpoint | None, show_progress: bool, started: float, spent: float = 0.0
) -> None:
    """From the start or from a checkpoint, to the result. `spent` is the run's time before this command."""
    try:
        with catching_signals(), open_context(plan, folder, show_progress) as context:
            context.warnings += folder.manifest().warnings
            if folder.parent_export_file.is_file():
                context.parent = read_record(folder.parent_export_file, Export)
            context.pool = Pool.load(folder.pool_file) if folder.pool_file.is_file() else taught_pool(context, folder)
            with plan.task.load(context, folder.replies_file) as course:
                context.budget.start_clock(time.monotonic() - started)
                if not course.reading:
                    context.budget.work_after = plan.task.workload(plan.splits).final_queries
                exported = {"task": plan.settings.task.kind, "columns": folder.manifest().columns}
                training = Training(context, course, folder, plan.task.exported() | exported, started - spent)
                training.counts_tokens = plan.counts_tokens
                is_update = folder.parent_predictions_file.is_file()
                training.amend = partial(what_changed if is_update else beside_teacher, context, folder)
                training.run(plan.learner, saved, spent)
    except (KeyboardInterrupt, RunError, UserError) as error:
        if folder.has_progress or not isinstance(error, UserError):
            log.warning("The run stopped early. To go on: promptopt resume %s", shlex.quote(str(folder.path)))
        raise


@contextmanager
def open_context(plan: RunPlan, folder: RunFolder | None = None, show_progress: bool = False) -> Iterator[Context]:
    settings, lm = plan.settings, plan.task.lm
    backbone = Backbone(plan.policy_lm, pick_device(settings.device), Wording(settings.prompt).bans)
    proposer = Proposer(backbone, settings.policy_lm, settings.prompt, settings.seed)
    usage = lm.usage if lm else Usage()
    with open_drafter(settings.proposer, settings.task_lm, folder.drafts_file if folder else None, usage) as drafter:
        yield Context(settings, plan.splits, proposer, usage, show_progress, drafter)


def _remove_first_files(folder: RunFolder) -> None:
    """The order leaves a run that can resume, or a folder that counts as unused, whenever the process is killed."""
    for file in (folder.steps_file, folder.manifest_file, *reversed(folder.first_files)):
        file.unlink(missing_ok=True)


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that the run can be resumed and evaluated from any folder."""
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
