"""`promptopt eval`: which prompts to score, on which rows and with which settings."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from promptopt.config.compose import amend, compose
from promptopt.config.overrides import DATA_SOURCES, Overrides, render
from promptopt.errors import UserError
from promptopt.predictor import Evaluation
from promptopt.progress import RowProgress
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, fresh_path
from promptopt.runs.migrate import FORMAT
from promptopt.runs.storage import private, read_record, writing
from promptopt.search.pool import Pool, shares_in_use
from promptopt.settings import Settings, TaskSettings
from promptopt.tasks import task_of
from promptopt.tasks.base import EvalRequest
from promptopt.workflows.eval_data import new_splits, own_splits
from promptopt.workflows.exports import top_exports
from promptopt.workflows.planning import pinned, probed
from promptopt.workflows.splits import read_splits, template_slots
from promptopt.workflows.stored_rows import stored_splits

log = logging.getLogger(__name__)

# A change in one of these keys of the task calls for its data to be read again.
DATA_KEYS = {"name", "labels", "target", "source"}


class Scored(NamedTuple):
    """One line of `eval`."""

    evaluation: Evaluation
    task_lm: str
    refitted: bool


def evaluate_prompts(
    overrides: Overrides, prompts: Sequence[str] | None, outputs: Path | None = None, save: Path | None = None
) -> Iterator[Scored]:
    """Without prompts or outputs, the empty and manual prompts are scored."""
    settings = compose(overrides)
    save = _where_to_save(settings.task, outputs, save, fresh_path("eval").with_suffix(".jsonl"))
    splits = read_splits(settings, test_is_enough=True).splits
    prompts = prompts or ([""] if settings.task.manual is None else ["", settings.task.manual])
    return _evaluate(EvalRequest(settings if outputs else probed(settings), splits, prompts, outputs), save)


def evaluate_run(
    path: Path,
    overrides: Overrides,
    prompts: Sequence[str] | None,
    top: int,
    outputs: Path | None = None,
    save: Path | None = None,
    with_manual: bool = False,
) -> Iterator[Scored]:
    if "experiment" in overrides:
        raise UserError("experiment= is a recipe for training. To score a run on another model, set task_lm=.")
    folder = RunFolder(path)
    exports, manifest = top_exports(folder, top), folder.manifest()
    trained = pinned(manifest.settings, manifest.revisions)
    if trained.search.layouts:
        trained = amend(trained, {"task.template": render(exports[0].source_template)})
        if "task.template" not in overrides:
            log.info("The search chose the layout %r. Set task.template for another.", exports[0].source_template)
    trained = trained.model_copy(update={"data": trained.data.model_copy(update={"teacher": None})})
    settings = amend(trained, _resets(overrides, trained) | overrides)
    save = _where_to_save(settings.task, outputs, save, path / f"{fresh_path('eval').name}.jsonl")
    if settings.task.kind != trained.task.kind:
        raise UserError(
            f"{path} is a run of task={trained.task.name}. For another kind, leave it out and give --prompt."
        )
    changed = {key for key, value in settings.task if value != getattr(trained.task, key)}
    if changed.isdisjoint(EvalRequest.LABEL_KEYS):
        settings, trained = (_with_labels(each, manifest.labels) for each in (settings, trained))
    new_slots = not set(template_slots(settings.task)) <= set(template_slots(trained.task))
    new_data = settings.data != trained.data or new_slots or bool(changed & DATA_KEYS)
    kept = stored_splits(folder)
    splits = new_splits(kept, settings, outputs is not None) if new_data else own_splits(kept, manifest, settings)
    revisions = {key: each for key, each in manifest.revisions.items() if key.removeprefix("task.") not in changed}
    held_out = read_record(folder.held_out_export_file, Export) if folder.held_out_export_file.is_file() else None
    pool = Pool.load(folder.pool_file) if folder.pool_file.is_file() else None
    pool = pool if pool and list(pool.labels) == list(splits.labels) else None
    taught = pool if pool and pool.from_teacher and not new_slots else None
    alone = top_exports(folder, top, by_words=True) if settings.task.kind == "classify" else exports
    request = EvalRequest(settings, splits, prompts, outputs, trained, exports, revisions, kept.test, held_out, taught)
    request = replace(request, shares=shares_in_use(pool, settings.task, splits.labels), with_manual=with_manual)
    request = replace(request, alone=alone)
    if settings.task_lm != trained.task_lm and not outputs:
        request = replace(request, settings=probed(settings))
    return _evaluate(request, save)


def _evaluate(request: EvalRequest, save: Path | None) -> Iterator[Scored]:
    if not request.rows:
        raise UserError("This run had no labelled rows, so there is nothing to score it on. Set data.test.")
    if not request.splits.test:
        log.warning("There is no test split, so these scores are on dev.")
    for predictor, refitted in task_of(request.settings.task.kind).predictors(request):
        with closing(RowProgress("Evaluating", True, len(request.rows))) as progress:
            found = predictor.evaluate(request.rows, request.split, progress.advance)
        if save:
            _append(save, found)
        yield Scored(found, request.settings.task_lm.name, refitted)
    if save:
        log.info("The outputs are in %s", save)


def _with_labels(settings: Settings, labels: list[str]) -> Settings:
    return settings.model_copy(update={"task": settings.task.model_copy(update={"labels": labels})})


def _resets(overrides: Overrides, trained: Settings) -> Overrides:
    """New data replaces all of the run's sources, and a new model what was known of the old. Workers are opt-in."""
    resets = {"workers": "none", "workers.count": "null", "workers.threads": "null", "workers.address": "null"}
    resets |= {"budget.tokens": "null", "budget.queries": "auto"}
    if overrides.get("prompt.style") == "words":
        resets |= {"prompt.shots": "0", "proposer": "none"}
    if "task" in overrides or any(key in overrides for key in DATA_SOURCES):
        resets |= dict.fromkeys(DATA_SOURCES, "null")
    if "task_lm" in overrides or "task_lm.name" in overrides:
        resets |= {"task_lm.revision": "null", "task_lm.chat": "auto", "task_lm.logprobs": "auto"}
        resets |= {"task_lm.extra": "null"}
    to_endpoint = overrides.get("task_lm.url", "null") != "null" and trained.task_lm.url is None
    if to_endpoint or overrides.get("task.verbalizer") == "words":
        resets |= {"task.verbalizer": "words", "task.readers": "auto", "task.question": "null", "task.shares": "auto"}
    return resets


def _where_to_save(task: TaskSettings, outputs: Path | None, save: Path | None, default: Path) -> Path | None:
    """Generated text is always saved, since it is slow to make again."""
    generates = task_of(task.kind).generates
    if (outputs or save) and not generates:
        raise UserError("--outputs and --save are for task=style, generate and custom. For labels, use `predict`.")
    if save and save.exists():
        raise UserError(f"{save} already exists, and eval never overwrites anything. Give --save another name.")
    return save or (default if generates and not outputs else None)


def _append(path: Path, evaluation: Evaluation) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a", encoding="utf-8", opener=private) as file:
            for record in evaluation.records:
                print(json.dumps({"format": FORMAT, **record.model_dump()}, ensure_ascii=False), file=file)
