"""`promptopt update` adds labels to a run. Its file may be laid out unlike the run's, and be partly labelled."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from promptopt.config.compose import amend
from promptopt.config.overrides import DATA_SOURCES, Overrides, render
from promptopt.data.columns import find_column, guess_labels, label_column, slot_columns
from promptopt.data.examples import JOINER, Example, Remarks, Splits, counted, listed, quoted
from promptopt.data.labels import label_key
from promptopt.data.loading import Loaded, read_rows
from promptopt.data.sameness import one_of_each, text_key, unseen
from promptopt.data.sources import read_source
from promptopt.data.splitting import as_in_pool, left_out, with_unseen_test
from promptopt.data.table import ReadOptions, Table
from promptopt.errors import UserError
from promptopt.report.predictions import Changes
from promptopt.runs.export import Export
from promptopt.runs.folder import RunFolder, check_unused
from promptopt.runs.formatting import percent
from promptopt.runs.loading import read_export
from promptopt.runs.records import Manifest, Result
from promptopt.settings import DataSettings, Settings, TaskSettings
from promptopt.workflows.splits import stored_splits, template_slots

# These settings describe one file. They have the values that leave everything to be detected.
DETECTED = {"text": None, "label": None, "header": None, "encoding": None, "separator": None, "quote": "double"}
MOST_ADVISED = 20
CLASS_KEYS = ("task.labels", "task.descriptions", "task.words", "task.shares")
FILE_KEYS = (*(f"data.{key}" for key in DETECTED), "data.no_label")
KEYS = ("run.dir", "device", "task_lm.url", "cache.enabled", "cache.dir", "cache.max_mb", *CLASS_KEYS, *FILE_KEYS)


def planned_update(parent: RunFolder, file: str, overrides: Overrides) -> tuple[Settings, Loaded]:
    """Return the settings and the rows of the new run."""
    path = parent.path
    manifest = parent.manifest()
    export = read_export(path)
    if not export.labels or export.reply or export.conversation:
        raise UserError(f"update refits a head or label words, and {path} has neither. Train again instead.")
    if others := [key for key in overrides if key not in KEYS]:
        raise UserError(f"update does not use {others[0]}. You may set: {', '.join(KEYS)}")
    settings = _settings(manifest, export, overrides)
    if settings.run.dir:
        check_unused(Path(settings.run.dir).expanduser())
    given = _read_file(file, settings, manifest, overrides)
    remarks = Remarks(given.notes, given.warnings)
    splits = replace(stored_splits(parent), labels=given.splits.labels)
    splits = _joined(splits, _without_own_predictions(given.splits.test, splits.test, parent, remarks), remarks)
    _check_classes(splits, manifest.labels, remarks)
    # The settings for this one file would misread the next.
    settings = settings.having("data", **{key: getattr(manifest.settings.data, key) for key in DETECTED})
    loaded = Loaded(
        splits, manifest.columns, remarks.notes, remarks.warnings, manifest.label_column or given.label_column
    )
    loaded.announce()
    return settings, loaded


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
        return settings.having("task", labels=manifest.settings.task.labels)
    descriptions = (manifest.settings.task.descriptions or {}) | (settings.task.descriptions or {})
    settings = settings.having("task", labels=[*manifest.labels, *added], descriptions=descriptions or None)
    return amend(settings, {"prompt.init": render(export.prompt)})


def _without_own_predictions(
    rows: Sequence[Example], test: Sequence[Example], parent: RunFolder, remarks: Remarks
) -> list[Example]:
    """No test label may move towards the model's prediction, since the score would rise with nothing learned."""
    tested = {text_key(row): set(row.labels) for row in test}
    answers = parent.predictions()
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


class _OnlyPredictions(UserError):
    """The file is the output of `predict`, and any other way to read it would only hide that."""


@dataclass(frozen=True)
class _Attempt:
    """One way to read the file, and the columns that it finds."""

    data: DataSettings
    table: Table
    label_column: str
    remarks: Remarks

    def names(self) -> list[str]:
        """Returns what seem to be its labels, roughly enough to compare attempts and to word advice."""
        cells = self.table.cells(self.label_column)
        return [name for cell in cells for part in re.split("[;|]", cell) if (name := part.strip(" []\"'"))]


def _read_file(file: str, settings: Settings, manifest: Manifest, overrides: Overrides) -> Loaded:
    """Reads it as a test file, since it need not have every label. Of several ways, the one with most labels wins."""
    labels = settings.task.labels or manifest.labels
    task = settings.task.model_copy(update={"labels": labels, "hub": None})
    attempts: list[_Attempt] = []
    errors: list[UserError] = []
    for data in _ways_to_read(file, settings.data, overrides):
        try:
            attempts.append(_attempt(data, task, manifest, "data.label" in overrides))
        except _OnlyPredictions:
            raise
        except UserError as error:
            errors.append(error)
    if not attempts:
        raise errors[0]
    known = {label_key(label): label for label in labels}
    best = max(attempts, key=lambda attempt: sum(label_key(name) in known for name in attempt.names()))
    table = _labelled_part(best) if task.kind == "multilabel" else best.table
    try:
        loaded = read_rows(best.data, task, template_slots(task), {"test": table}, True)
    except UserError as error:
        strange = [name for name in dict.fromkeys(best.names()) if label_key(name) not in known]
        raise UserError(f"{error} {_advice(strange, known)}".strip()) from error
    warnings = [each for each in loaded.warnings if "duplicate row" not in each]
    return replace(loaded, notes=best.remarks.notes + loaded.notes, warnings=best.remarks.warnings + warnings)


def _ways_to_read(file: str, data: DataSettings, overrides: Overrides) -> list[DataSettings]:
    """The run's layout was set for another file, so it comes second. Its encoding gives way to UTF-8 by itself."""
    sources = dict.fromkeys([*(key.removeprefix("data.") for key in DATA_SOURCES), "unlabelled", "shots"])
    own = data.model_copy(update=sources | {"test": file})
    detected = own.model_copy(update={key: value for key, value in DETECTED.items() if f"data.{key}" not in overrides})
    ways = [detected.model_copy(update={"encoding": data.encoding}), own, detected]
    return [way for index, way in enumerate(ways) if way not in ways[:index]]


def _attempt(data: DataSettings, task: TaskSettings, manifest: Manifest, is_label_asked_for: bool) -> _Attempt:
    slots = template_slots(task)
    options = ReadOptions(data, [*slots, *manifest.columns.values(), manifest.label_column])
    table = dict(read_source(task, options))["test"]
    columns = slot_columns(table, slots, data, manifest.columns)
    if not is_label_asked_for and _has_only_predictions(table, manifest):
        raise _OnlyPredictions(
            f"{table.source} has the model's own predictions, and no column of your labels. Add a column named "
            "'label', or set data.label to the column that you have checked."
        )
    label = label_column(table, data, columns.values(), manifest.label_column)
    found = data.model_copy(update={"text": columns.get("text"), "label": label})
    return _Attempt(found, table, label, options.remarks)


def _has_only_predictions(table: Table, manifest: Manifest) -> bool:
    """A run's own labels may be in a column named `prediction`, but not beside the probabilities of `predict`."""
    if "prediction" not in table.columns:
        return False
    if manifest.label_column == "prediction":
        return any(f"p_{label}" in table.columns for label in manifest.labels)
    return not (find_column(table, manifest.label_column) or guess_labels(table, table.columns))


def _labelled_part(attempt: _Attempt) -> Table:
    """With several labels a row, an empty cell could mean none of them. In this file, it means that nobody looked."""
    table = attempt.table
    kept = [row for row, cell in zip(table.rows, table.cells(attempt.label_column), strict=True) if cell.strip()]
    how = "Write [] for a row to which no label applies."
    if not kept:
        raise UserError(f"{table.source} has no labels in {attempt.label_column!r}. Fill them in. {how}")
    if skipped := len(table.rows) - len(kept):
        attempt.remarks.warnings.append(f"{table.source}: left out {counted(skipped, 'row')} with no label. {how}")
    return table.with_rows(kept)


def _advice(strange: list[str], known: dict[str, str]) -> str:
    """A name that is close to a label is more likely a slip than a new class."""
    for name in strange:
        if close := get_close_matches(label_key(name), known, 1, 0.8):
            return f"Is {quoted(name)} a slip for {quoted(known[close[0]])}?"
    if not strange:
        return ""
    names = [name if name.isidentifier() else render(name) for name in strange[:MOST_ADVISED]]
    setting = shlex.quote(f"task.labels=[{','.join(names)}]")
    return f"To add {listed(strange)} to the run's classes, repeat the command with {setting}"


def what_changed(folder: RunFolder, result: Result) -> Result:
    """Add a note on the rows that both runs report. Both are judged by the labels as they are now."""
    changes = Changes.between(folder.predictions(folder.parent_predictions_file), folder.predictions())
    count = len(changes.pairs)
    if not count:
        return result
    now = sum(after.prediction == after.wanted for _, after in changes.pairs)
    was = now - len(changes.mended) + len(changes.broken)
    note = (
        f"Of {counted(count, f'{result.reported_split} row')}, the update changed the prediction of "
        f"{len(changes.changed):,}: {len(changes.mended):,} became right, and {len(changes.broken):,} became wrong. "
        f"The share that is right went from {percent(was / count)}% to {percent(now / count)}%."
    )
    return result.model_copy(update={"notes": [*result.notes, note]})
