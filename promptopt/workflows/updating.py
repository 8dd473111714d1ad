"""`promptopt update`: the settings and the rows of a run that adds labels to another."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from promptopt.config.compose import amend
from promptopt.config.overrides import Overrides, render
from promptopt.data.examples import JOINER, Example, Splits
from promptopt.data.labels import label_key
from promptopt.data.loading import Loaded
from promptopt.data.remarks import Remarks, counted, listed
from promptopt.data.sameness import one_of_each, text_key, unseen
from promptopt.data.splitting import left_out, with_unseen_test
from promptopt.data.unlabelled import as_in_pool
from promptopt.errors import UserError
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, check_unused
from promptopt.runs.records import Manifest
from promptopt.settings import Settings
from promptopt.workflows.exports import read_export
from promptopt.workflows.stored_rows import stored_splits
from promptopt.workflows.update_file import DETECTED, read_update_file

log = logging.getLogger(__name__)

CLASS_KEYS = ("task.labels", "task.descriptions", "task.words", "task.shares")
FILE_KEYS = (*(f"data.{key}" for key in DETECTED), "data.no_label")
KEYS = ("run.dir", "device", "task_lm.url", "cache.enabled", "cache.dir", "cache.max_mb", *CLASS_KEYS, *FILE_KEYS)


class Update(NamedTuple):
    """What a new run starts from."""

    settings: Settings
    loaded: Loaded
    parent: RunFolder


def planned_update(path: Path, file: str, overrides: Overrides) -> Update:
    parent = RunFolder(path)
    manifest = parent.manifest()
    export = read_export(path)
    if not export.labels or export.reply:
        raise UserError(f"update refits a head or label words, and {path} has neither. Train again instead.")
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"update does not use {others[0]}. You may set: {', '.join(KEYS)}")
    settings = _settings(manifest, export, overrides)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    given = read_update_file(file, settings, manifest, overrides)
    remarks = Remarks(given.notes, given.warnings)
    splits = replace(stored_splits(parent), labels=given.splits.labels)
    splits = _joined(splits, _without_own_predictions(given.splits.test, splits.test, parent, remarks), remarks)
    _check_classes(splits, manifest.labels, remarks)
    for note in remarks.notes:
        log.info(note)
    for warning in remarks.warnings:
        log.warning(warning)
    # The settings for this one file would misread the next.
    data = settings.data.model_copy(update={key: getattr(manifest.settings.data, key) for key in DETECTED})
    loaded = Loaded(splits, manifest.columns, [], remarks.warnings, manifest.label_column or given.label_column)
    return Update(settings.model_copy(update={"data": data}), loaded, parent)


def _settings(manifest: Manifest, export: Export, overrides: Overrides) -> Settings:
    """Returns the parent's settings without a search. The labels that `task.labels` names join the parent's."""
    same = {"run.dir": "null", "data.teacher": "null", "budget.steps": "0", "budget.minutes": "null", "workers": "none"}
    same |= dict.fromkeys(["workers.count", "workers.threads", "workers.address"], "null")
    if not export.head:
        same |= {"prompt.init": render(export.prompt), "task.template": render(export.source_template)}
        same |= {"search.layouts": "false", "data.unlabelled": "null", "task.readers": "auto", "task.shares": "auto"}
        same |= {"task.question": "null"}
    settings = amend(manifest.settings, same | overrides)
    known = set(map(label_key, manifest.labels))
    added = [label for label in settings.task.labels or () if label_key(label) not in known]
    if not added:
        if unused := [key for key in ("task.descriptions", "task.words") if key in overrides]:
            raise UserError(f"update uses {unused[0]} only when task.labels adds a class. Train again to change it.")
        task = settings.task.model_copy(update={"labels": manifest.settings.task.labels})
        return settings.model_copy(update={"task": task})
    descriptions = (manifest.settings.task.descriptions or {}) | (settings.task.descriptions or {})
    task = settings.task.model_copy(update={"labels": [*manifest.labels, *added], "descriptions": descriptions or None})
    return amend(settings.model_copy(update={"task": task}), {"prompt.init": render(export.prompt)})


def _without_own_predictions(
    rows: Sequence[Example], test: Sequence[Example], parent: RunFolder, remarks: Remarks
) -> list[Example]:
    """No test label may move towards the model's prediction, since the score would rise with nothing learned."""
    tested = {text_key(row): set(row.labels) for row in test}
    answers = parent.answers(parent.predictions_file)
    predicted = {text_key(Example(row.fields, "")): set(filter(None, row.prediction.split(JOINER))) for row in answers}

    def flatters(row: Example) -> bool:
        key = text_key(row)
        new = set(row.labels)
        prediction = predicted.get(key, new)
        return key in tested and bool((new ^ tested[key]) - (new ^ prediction))

    if refused := [" ".join(row.fields.values()) for row in rows if flatters(row)]:
        remarks.warnings.append(
            f"Kept the labels of {counted(len(refused), 'test row')}, since the file gives what the model predicted "
            f"for them: {listed(refused, 2)}. If those labels were wrong, correct them in your data and train again."
        )
    return [row for row in rows if not flatters(row)]


def _joined(splits: Splits, rows: Sequence[Example], remarks: Remarks) -> Splits:
    """A text that the run has keeps its split, and gets the file's last label for it. Any other joins train."""
    later = {text_key(row): row for row in rows}
    known = {text_key(row): row for row in [*splits.train, *splits.dev, *splits.test]}
    corrected = sum(key in known and known[key].labels != row.labels for key, row in later.items())
    added = as_in_pool([row for key, row in later.items() if key not in known], splits.unlabelled)
    remarks.notes.append(f"Added {counted(len(added), 'row')}, and corrected {counted(corrected, 'label')}")
    train, dev, test = (
        [replace(later.get(text_key(row), row), fields=row.fields) for row in part]
        for part in (splits.train, splits.dev, splits.test)
    )
    # A run from names alone has no dev of its own. Each of its rows is scored by a fit without that row.
    trained = set(map(text_key, train))
    dev = [row for row in dev if text_key(row) not in trained]
    train += added
    # Copies of the new rows can no longer be scored.
    unseen_dev = unseen(dev, train)
    train += left_out(dev, unseen_dev)
    pool = one_of_each(splits.unlabelled, added)
    joined = replace(splits, train=train, dev=unseen_dev or train, test=test, unlabelled=pool)
    return with_unseen_test(joined, [*train, *unseen_dev], "train or dev", remarks)


def _check_classes(splits: Splits, earlier: Sequence[str], remarks: Remarks) -> None:
    learned = {label for row in [*splits.train, *splits.dev] for label in row.labels}
    added = [label for label in splits.labels if label not in earlier]
    if missing := [label for label in added if label not in learned]:
        raise UserError(f"The file has no example of {listed(missing)} to learn from. Add some, or change task.labels.")
    if any(row.label for row in splits.train) and not splits.unlabelled and (lost := set(earlier) - learned):
        raise UserError(f"These corrections would leave no example of {min(lost)!r}. Train again without it.")
    tested = {label for row in splits.test for label in row.labels}
    if splits.test and (untested := [label for label in added if label not in tested]):
        remarks.warnings.append(f"The test rows have no example of the new {listed(untested)}, so no score covers it.")
