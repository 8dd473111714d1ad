"""`promptopt update`: the settings and the rows of a run that adds labels to another."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from promptopt.config.compose import amend
from promptopt.config.overrides import DATA_SOURCES, Overrides, render
from promptopt.data.examples import Example, Splits
from promptopt.data.loading import Loaded
from promptopt.data.remarks import counted
from promptopt.errors import ColumnError, UserError
from promptopt.runs.folder import RunFolder, check_unused
from promptopt.runs.formatting import spreadsheet_key
from promptopt.settings import Settings
from promptopt.tasks import task_of
from promptopt.workflows.exports import read_export
from promptopt.workflows.stored_rows import stored_splits

log = logging.getLogger(__name__)

FILE_KEYS = ("data.text", "data.label", "data.header", "data.encoding", "data.separator", "data.quote", "data.no_label")
KEYS = ("run.dir", "device", "task.shares", "task_lm.url", "cache.enabled", "cache.dir", "cache.max_mb", *FILE_KEYS)


class Update(NamedTuple):
    """What a new run starts from."""

    settings: Settings
    loaded: Loaded
    parent: RunFolder


def planned_update(path: Path, file: str, overrides: Overrides) -> Update:
    parent = RunFolder(path)
    manifest, export = parent.manifest(), read_export(path)
    if not export.labels or export.reply:
        raise UserError(f"update refits a head or label words, and {path} has neither. Train again instead.")
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"update does not use {others[0]}. You may set: {', '.join(KEYS)}")
    same = {"run.dir": "null", "data.teacher": "null", "budget.steps": "0", "budget.minutes": "null", "workers": "none"}
    same |= dict.fromkeys(["workers.count", "workers.threads", "workers.address"], "null")
    if not export.head:
        same |= {"prompt.init": render(export.prompt), "task.template": render(export.source_template)}
        same |= {"search.layouts": "false", "data.unlabelled": "null", "task.readers": "auto", "task.shares": "auto"}
        same |= {"task.question": "null"}
    settings = amend(manifest.settings, same | overrides)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    given = _read(settings, file, manifest.labels, export.columns, manifest.label_column)
    splits, note = _joined(stored_splits(parent), list(given.splits.test))
    for line in [*given.notes, note]:
        log.info(line)
    for warning in given.warnings:
        log.warning(warning)
    loaded = Loaded(splits, manifest.columns, [], given.warnings, manifest.label_column or given.label_column)
    return Update(settings, loaded, parent)


def _read(settings: Settings, file: str, labels: list[str], columns: dict[str, str], label: str | None) -> Loaded:
    """The file is read as a test file is, since it need not have every label."""
    task = settings.task.model_copy(update={"labels": labels, "hub": None})
    unset = dict.fromkeys([*(key.removeprefix("data.") for key in DATA_SOURCES), "unlabelled", "shots"])
    data = settings.data.model_copy(update=unset | {"test": file})
    like = {"text": data.text or columns.get("text"), "label": data.label or label}
    try:
        loaded = task_of(task.kind).read(data.model_copy(update=like), task, None, True)
    except ColumnError:
        # The file may name its columns in another way than the run's own did.
        loaded = task_of(task.kind).read(data, task, None, True)
    return replace(loaded, warnings=[each for each in loaded.warnings if "duplicate row" not in each])


def _joined(splits: Splits, rows: list[Example]) -> tuple[Splits, str]:
    """A text that the run has keeps its split, and gets the file's last label for it. Any other joins train."""
    later, known, unlabelled = (
        {spreadsheet_key(row.fields.values()): row for row in part}
        for part in (rows, [*splits.train, *splits.dev, *splits.test], splits.unlabelled)
    )
    corrected = sum(key in known and known[key].labels != row.labels for key, row in later.items())
    # A text that `suggest` wrote with an apostrophe loses that again.
    added = [replace(row, fields=unlabelled.get(key, row).fields) for key, row in later.items() if key not in known]
    train, dev, test = (
        [replace(later.get(spreadsheet_key(row.fields.values()), row), fields=row.fields) for row in part]
        for part in (splits.train, splits.dev, splits.test)
    )
    # A run from names alone has no dev. Each of its rows is scored by a fit without that row.
    train, dev = [*train, *added], dev or [*train, *added]
    rest = [row for row in splits.unlabelled if spreadsheet_key(row.fields.values()) not in later]
    note = f"Added {counted(len(added), 'row')}, and corrected {counted(corrected, 'label')}"
    joined = replace(splits, train=train, dev=dev, test=test, unlabelled=rest)
    if train[0].label and not rest and (lost := set(splits.labels) - {row.label for row in [*train, *dev]}):
        raise UserError(f"These corrections would leave no example of {min(lost)!r}. Train again without it.")
    return joined, note
