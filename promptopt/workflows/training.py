"""Starting a run, and training it in its folder."""

import logging
import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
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
from promptopt.prompts.wording import Wording
from promptopt.runs.checkpoints import Checkpoint
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Manifest
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.problem import Context, ProblemFactory
from promptopt.search.proposal import Proposer
from promptopt.search.starting import new_search, restored_search
from promptopt.search.training import Training
from promptopt.settings import Settings
from promptopt.workflows.estimating import estimate
from promptopt.workflows.planning import RunPlan, plan_new_run, probed
from promptopt.workflows.splits import as_read, by_split, store_splits

log = logging.getLogger(__name__)

PACKAGES = ("promptopt", "torch", "transformers", "tokenizers", "datasets", "hydra-core", "numpy")


def start(settings: Settings, loaded: Loaded, show_progress: bool = True) -> RunFolder:
    path = Path(settings.run.dir).expanduser() if settings.run.dir else fresh_path(settings.task.name)
    settings = probed(_with_absolute_paths(as_read(settings, loaded)))
    warnings, whole = list(loaded.warnings), by_split(loaded.splits)
    plan = plan_new_run(settings, loaded.splits)
    splits = plan.splits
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
        store_splits(folder, splits)
        write_atomically(folder.manifest_file, to_json(manifest))
        log.info("Saving the run in %s", path)
        try:
            train(folder, plan, None, show_progress)
        except UserError:
            # Leave the folder free for the corrected command.
            if not folder.has_progress:
                folder.manifest_file.unlink()
                folder.data_file.unlink()
            raise
    return folder


def train(folder: RunFolder, plan: RunPlan, saved: Checkpoint | None, show_progress: bool, spent: float = 0.0) -> None:
    """Search, from the start or from a checkpoint, and write the result. `spent` is the run's time so far."""
    try:
        with catching_signals(), loaded_models(plan, folder, show_progress) as (context, make_problem):
            parts = (context, make_problem, plan.learner)
            search = restored_search(*parts, saved) if saved else new_search(*parts)
            context.budget.add_lost_time(spent)
            exported = plan.task.exported() | {"task": plan.settings.task.kind, "columns": folder.manifest().columns}
            training = Training(search, folder, exported, plan.counts_tokens)
            if saved is None:
                training.save()
            training.run()
    except (KeyboardInterrupt, RunError, UserError) as error:
        if folder.has_progress or not isinstance(error, UserError):
            log.warning("The run stopped early. To go on: promptopt resume %s", shlex.quote(str(folder.path)))
        raise


@contextmanager
def loaded_models(
    plan: RunPlan, folder: RunFolder | None = None, show_progress: bool = False
) -> Iterator[tuple[Context, ProblemFactory]]:
    """The budget's clock starts once the models have loaded."""
    settings, lm = plan.settings, plan.task.lm
    backbone = Backbone(plan.policy_lm, pick_device(settings.device), Wording(settings.prompt).bans)
    proposer = Proposer(backbone, settings.policy_lm, settings.prompt, settings.seed)
    replies, drafts = (folder.replies_file, folder.drafts_file) if folder else (None, None)
    usage = lm.usage if lm else Usage()
    with (
        plan.task.load(replies) as make_problem,
        open_drafter(settings.proposer, settings.task_lm, drafts, usage) as drafter,
    ):
        yield Context(settings, plan.splits, proposer, usage, show_progress, drafter), make_problem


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
    if folder := settings.cache.dir:
        content["cache"]["dir"] = str(Path(folder).expanduser().absolute())
    return Settings.model_validate(content)


def _absolute(name: str) -> str:
    """Anything but a path that exists may be a name on the hub."""
    return str(path.absolute()) if (path := Path(name).expanduser()).exists() else name
