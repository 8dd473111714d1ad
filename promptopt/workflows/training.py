"""Starting a run, and taking one up again."""

import logging
import platform
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from promptopt.config.compose import amend
from promptopt.config.overrides import DATA_PATHS, JUDGE_MODELS, Overrides
from promptopt.data.examples import Splits, fingerprint
from promptopt.data.loading import Loaded
from promptopt.errors import RunError, UserError
from promptopt.interrupts import catching_signals
from promptopt.models import plans
from promptopt.models.checks import check_same_model
from promptopt.models.interface import Usage
from promptopt.policy.backbone import Backbone
from promptopt.pretrained import Pretrained, hub_revision
from promptopt.prompts.wording import Wording
from promptopt.runs.folder import RunFolder, check_unused, fresh_path, locked
from promptopt.runs.records import Export, Manifest, Result
from promptopt.runs.storage import to_json, write_atomically
from promptopt.search.budget import Budget
from promptopt.search.sampling import capped
from promptopt.search.training import Training
from promptopt.settings import BudgetSettings, Settings
from promptopt.tasks.classification.plan import TaskPlan
from promptopt.tasks.classification.problem import ClassificationProblem
from promptopt.tasks.generation.problem import GenerationProblem
from promptopt.workflows.planning import Plan, plan_run
from promptopt.workflows.splits import by_split, store_splits, stored_splits

log = logging.getLogger(__name__)

RESUMABLE = (
    "budget",
    "cache",
    "tracker",
    "device",
    "workers",
    "run.checkpoint_seconds",
    "task_lm.batch_tokens",
    "task_lm.prefix_cache_mb",
    "task_lm.url",
    "task_lm.max_length",
    "task_lm.concurrency",
    "task_lm.timeout",
    "task_lm.retries",
)
PACKAGES = ("promptopt", "torch", "transformers", "tokenizers", "datasets", "hydra-core", "numpy")


def start(settings: Settings, loaded: Loaded, show_progress: bool = True) -> RunFolder:
    path = Path(settings.run.dir).expanduser() if settings.run.dir else fresh_path(settings.task.name)
    settings = probed(_with_absolute_paths(settings))
    plan, policy = plan_run(settings, loaded.splits, {})
    warnings, whole = list(loaded.warnings), by_split(loaded.splits)
    splits = replace(loaded.splits, test=capped(loaded.splits.test, settings.data.max_test, settings.data.seed))
    if len(splits.test) < len(whole["test"]):
        warnings.append(
            f"Test scores are on a sample of {len(splits.test):,} of the {len(whole['test']):,} rows "
            "(data.max_test). `promptopt eval` takes them all."
        )
        log.warning(warnings[-1])
    manifest = Manifest(
        settings=settings,
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        revisions=plan.revisions | {"policy_lm": policy.revision},
        labels=list(splits.labels),
        columns=loaded.columns,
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
            _train(folder, plan, policy, splits, show_progress)
        except UserError:
            if not folder.has_progress:  # so the corrected command may use the folder
                folder.manifest_file.unlink()
                folder.data_file.unlink()
            raise
    return folder


def resume(folder: RunFolder, overrides: Overrides, show_progress: bool = True) -> None:
    """Finish a run, or with a new budget, go on from before its race."""
    folder.manifest()
    with locked(folder.path):
        manifest, settings = folder.manifest(), settings_to_resume(folder, overrides)
        if settings is None:
            how = "To go on, raise its budget, as in budget.queries=24000."
            exhausted = folder.result().stop_reason == "exhausted"
            log.info("%s has already finished. %s", folder.path, "It has nothing new to try." if exhausted else how)
            return
        splits = stored_splits(folder)
        plan, policy = plan_run(pinned(settings, manifest.revisions), splits, manifest.revisions)
        for key, revision in (plan.revisions | {"policy_lm": policy.revision}).items():
            if revision != manifest.revisions.get(key):
                raise UserError(f"The files of the run's {key} have changed since it began. Put them back.")
        folder.reopen()
        write_atomically(folder.manifest_file, to_json(manifest.model_copy(update={"settings": settings})))
        _train(folder, plan, policy, splits, show_progress)


def settings_to_resume(folder: RunFolder, overrides: Overrides) -> Settings | None:
    """None if there is nothing left to do. This only reads."""
    check_resumable(overrides)
    manifest, result = folder.manifest(), folder.finished_result()
    settings = amend(manifest.settings, overrides)
    check_same_model(manifest.settings.task_lm, settings.task_lm)
    if result and (settings.budget == manifest.settings.budget or result.stop_reason == "exhausted"):
        return None
    if result:
        _check_extends(manifest.settings.budget, settings.budget, len(manifest.labels), result)
    return settings


def check_resumable(overrides: Overrides) -> None:
    if fixed := [key for key in overrides if key not in RESUMABLE and key.split(".")[0] not in RESUMABLE]:
        raise UserError(f"{fixed[0]} cannot change in a run that has begun. These can: {', '.join(RESUMABLE)}.")


def probed(settings: Settings) -> Settings:
    return settings.model_copy(update={"task_lm": plans.probed(settings.task_lm, settings.task.kind == "classify")})


def pinned(settings: Settings, revisions: Mapping[str, str]) -> Settings:
    """With the models at the revisions that a run used."""
    return settings.model_copy(
        update={
            key: getattr(settings, key).model_copy(update={"revision": hub_revision(revision)})
            for key, revision in revisions.items()
            if key in ("task_lm", "policy_lm")
        }
    )


def _train(folder: RunFolder, plan: Plan, policy: Pretrained, splits: Splits, show_progress: bool) -> None:
    settings, usage = plan.settings, plan.lm.usage if plan.lm else Usage()
    try:
        with catching_signals(), ExitStack() as stack:
            backbone = Backbone(policy, plan.device, Wording(settings.prompt).bans)
            problem: ClassificationProblem | GenerationProblem
            if isinstance(plan, TaskPlan):
                labelling, fields = stack.enter_context(plan.load(folder.replies_file)), plan.exported()
                problem = ClassificationProblem(settings, splits, backbone, labelling, plan.answers, usage=usage)
            else:
                task, slots = stack.enter_context(plan.load(folder.replies_file)), plan.template.slots or ["text"]
                fields = plan.exported(task)
                problem = GenerationProblem(settings, splits, backbone, task, slots, plan.scorable, usage=usage)
            blank = Export(prompt="", template="", columns=folder.manifest().columns, **fields)
            Training(problem, folder, blank, show_progress).run()
    except (KeyboardInterrupt, RunError, UserError) as error:
        if folder.has_progress or not isinstance(error, UserError):
            log.warning("The run stopped early. To go on: promptopt resume %s", shlex.quote(str(folder.path)))
        raise


def _check_extends(old: BudgetSettings, new: BudgetSettings, classes: int, result: Result) -> None:
    budget = Budget(new, classes)
    steps = new.steps or result.steps
    if (
        budget.max_queries < result.queries
        or budget.max_seconds < result.seconds
        or steps < result.steps
        or budget.max_tokens < (result.tokens or 0)
    ):
        raise UserError(
            f"The run has already used {result.queries:,} queries, {result.steps} steps and "
            f"{result.seconds / 60:.1f} minutes. A new budget counts those, so it must be larger."
        )
    key = result.stop_reason
    if getattr(new, key) == getattr(old, key):
        raise UserError(f"The run stopped at budget.{key}={getattr(old, key)}. Raise that too, or set it to null.")


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that the run can be resumed and evaluated from any folder."""
    content = settings.model_dump()
    local = ["task_lm.name"] * (settings.task_lm.url is None)
    file, _, function = (settings.task.reward or "").rpartition(":")
    if file.endswith(".py"):
        content["task"]["reward"] = f"{Path(file).expanduser().absolute()}:{function}"
    for key in (*DATA_PATHS, *JUDGE_MODELS, *local, "data.hub", "cache.dir", "policy_lm.name"):
        section, name = key.split(".")
        value = content[section][name]
        if value and (Path(value).expanduser().exists() or key == "cache.dir"):
            content[section][name] = str(Path(value).expanduser().absolute())
    return Settings.model_validate(content)
