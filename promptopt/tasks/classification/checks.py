"""Checks on the settings of a head, and on an export that has labels, since users may edit it."""

import difflib
from pathlib import Path

from promptopt.errors import UserError
from promptopt.prompts.prompt import Template
from promptopt.runs.export import Export, HeadExport
from promptopt.settings import Settings


def has_head(settings: Settings) -> bool:
    """Whether the run fits one: as its classifier, or to label its unlabelled rows."""
    labels_rows = bool(settings.data.unlabelled) and not settings.data.teacher
    return settings.task.verbalizer == "fitted" or (labels_rows and uses_pool(settings))


def uses_pool(settings: Settings) -> bool:
    """A recipe without a pool, such as the paper's, and the user's own reward see only true labels."""
    return settings.task.verbalizer == "fitted" or (
        settings.recipe is not None and settings.recipe.name in ("taught", "instruction")
    )


def check_head_settings(settings: Settings) -> None:
    task = settings.task
    if settings.data.teacher and not (task.kind == "classify" and uses_pool(settings)):
        raise UserError("data.teacher is for one label a row, without experiment=paper, task.reward or search.layouts.")
    given = {"readers": task.readers not in ("auto", None, []), "question": task.question}
    if not has_head(settings) and (key := next(filter(given.get, given), None)):
        raise UserError(
            f"task.{key} is for a head, and this run has none. Set task.verbalizer=fitted, or leave it out."
        )
    if task.kind == "multilabel" and task.shares != "auto":
        raise UserError("task.shares is for one label a row.")
    if task.shares != "auto" and not has_head(settings) and (task.calibrate is False or settings.prompt.is_instruction):
        raise UserError(
            "task.shares is for a head or calibrated label words, and this run has neither. "
            "Set task.verbalizer=fitted or task.calibrate=true, or leave it out."
        )
    if task.effort == "fast" and given["readers"]:
        raise UserError("task.effort=fast reads with one model. Leave out task.readers, or set task.effort=balanced.")


def check_head(export: Export, path: Path) -> None:
    Template.parse(export.source_template)
    if len(export.labels) < 2:
        raise UserError(f"{path} needs two `labels` or more.")
    for key in export.model_extra or ():
        if meant := difflib.get_close_matches(key.lower(), Export.model_fields, 1, 0.7):
            raise UserError(f"{path} has a field `{key}`, which promptopt would ignore. Did you mean `{meant[0]}`?")
        if isinstance(value := (export.model_extra or {})[key], dict) and {"weights", "bias"} <= set(value):
            raise UserError(f"{path} has a head under the name `{key}`, which promptopt would ignore. Call it `head`.")
    if export.thresholds and export.task_kind != "multilabel":
        raise UserError(f"{path} has `thresholds`, which are for the `task` multilabel.")
    if head := export.head:
        _check_whole(head, export, path)
        return
    for name, entries in (("words", export.words), ("offsets", export.offsets or export.words)):
        if set(entries) != set(export.labels) or not all(export.words.values()):
            raise UserError(f"{path} needs a `head`, or `{name}` for each of its labels, {export.labels}.")


def _check_whole(head: HeadExport, export: Export, path: Path) -> None:
    if (head.labels, head.template) != (export.labels, export.template):
        raise UserError(f"In {path}, `head` was fitted for another prompt or other `labels`. Undo the edit.")
    if head.kinds != [reader.kind for reader in head.readers]:
        raise UserError(f"In {path}, `head` was fitted with the readers {head.kinds}. Undo the edit.")
    for reader in head.readers:
        if {len(reader.weights), len(head.bias)} != {len(export.labels)} or len(set(map(len, reader.weights))) > 1:
            raise UserError(f"In {path}, `head` needs a bias and a row of weights for each of the `labels`.")
